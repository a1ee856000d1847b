"""The network lab: one machine as several hosts, each behind a link that the user describes."""
