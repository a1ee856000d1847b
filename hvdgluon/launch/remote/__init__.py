"""A job on other hosts.

ssh or mpirun starts one `agent` on each host, with nothing of the job on its command line. The
launcher's `link` then sends it the command, the environment and its slots over standard input.
The agent starts the processes as a local launcher would, and reports their output and exits.
"""
