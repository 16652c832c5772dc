"""What the environments of both generations of verifiers do with a reply."""

import os


def obey(reply):
    if reply == "die":
        os._exit(1)
    if reply == "outage":
        raise ConnectionRefusedError("The service is down.")
    if reply == "bug":
        raise KeyError("TimeoutError")
