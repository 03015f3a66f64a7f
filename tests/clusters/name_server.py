"""Usage: name_server.py ADDRESS

Answers that no name exists. With no server at all, each lookup would take seconds.
"""

import socket
import sys

NO_SUCH_NAME = b"\x81\x83"

with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as server:
    server.bind((sys.argv[1], 53))
    print("listening", flush=True)
    while True:
        query, client = server.recvfrom(4096)
        server.sendto(query[:2] + NO_SUCH_NAME + query[4:], client)
