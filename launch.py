#!/usr/bin/env python3
"""MXNet's launch.py, on hvdgluon's launcher: launch.py -n 4 -s 2 --launcher local COMMAND"""

from hvdgluon.cli import launch_main

if __name__ == "__main__":
    launch_main()
