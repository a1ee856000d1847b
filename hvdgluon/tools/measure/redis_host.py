"""The server of a Redis run. It starts Redis and the primary, so they sit behind its link.

It then serves as an ordinary kvstore server, which carries only the workers' barriers.
"""

import os
import sys
from pathlib import Path

from hvdgluon.launch.own_redis import beside, own_redis
from hvdgluon.storage.atomic import replacing
from hvdgluon.tools.measure.contenders import REDIS_URL_VARIABLE
from kvstore.__main__ import main as serve_kvstore


def main() -> None:
    # With the role set, the primary's import of MXNet would turn it into a stock server.
    outside_job = {name: v for name, v in os.environ.items() if not name.startswith("DMLC_")}
    address = os.environ["DMLC_NODE_HOST"]  # loopback, or a host of the closed network lab
    with (
        own_redis("--protected-mode", "no", address=address) as url,
        beside([sys.executable, "-m", "hvdgluon", "serve", url], outside_job),
    ):
        with replacing(Path(os.environ[REDIS_URL_VARIABLE])) as temporary:
            temporary.write_text(url)
        serve_kvstore()


if __name__ == "__main__":
    main()
