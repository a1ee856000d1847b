"""Communication between ranks: the engines, collective calls, shared memory and `Job`."""
