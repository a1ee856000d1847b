"""Training in which each worker steps by itself: `AsyncTrainer` and `ElasticTrainer`."""
