"""`update_on_kvstore=True`: each way has a worker's side and a server's service."""
