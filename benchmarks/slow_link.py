"""Runs a script as a job of two trainers whose link to their pserver delays every packet.

It needs a network namespace of its own. What is sent to FAR goes into a TUN device, and comes back
with its two addresses exchanged, which leaves its checksums right. So TCP itself sees the delay.
"""

import argparse
import collections
import contextlib
import fcntl
import os
import select
import struct
import subprocess
import sys
import tempfile
import time

from measure import BUILD

NEAR, FAR, PORT, TRAINERS = "10.9.0.1", "10.9.0.2", 6170, 2
MAX_PACKET_BYTES = 65_000
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000


def open_link() -> int:
    link = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(link, TUNSETIFF, struct.pack("16sH", b"slow", IFF_TUN | IFF_NO_PI))
    for words in (f"address add {NEAR}/24 dev slow", f"link set slow mtu {MAX_PACKET_BYTES} up"):
        subprocess.run(["ip", *words.split()], check=True)
    return link


def reflect(link: int, delay_seconds: float, processes: list[subprocess.Popen[bytes]]) -> None:
    """Until all have ended, or one has failed."""
    on_the_way: collections.deque[tuple[float, bytearray]] = collections.deque()
    while True:
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            os.write(link, on_the_way.popleft()[1])
        timeout = max(on_the_way[0][0] - time.monotonic(), 0) if on_the_way else 0.1
        if select.select([link], [], [], timeout)[0]:
            packet = bytearray(os.read(link, MAX_PACKET_BYTES))
            if packet[0] >> 4 == 4:
                packet[12:16], packet[16:20] = packet[16:20], packet[12:16]
                on_the_way.append((time.monotonic() + delay_seconds, packet))
        elif not on_the_way:
            statuses = [each.poll() for each in processes]
            if any(statuses) or None not in statuses:
                return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay-ms", type=float, required=True, help="each way")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    link = open_link()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        subprocess.run([BUILD / "blockmap", "credentials", f"{folder}/credentials"], check=True)
        job = os.environ | {
            "PADDLE_PSERVERS_IP_PORT_LIST": f"{FAR}:{PORT}",
            "PADDLE_TRAINERS_NUM": str(TRAINERS),
            "BLOCKMAP_CREDENTIALS": f"{folder}/credentials",
        }
        pserver = [str(BUILD / "blockmap"), "pserver", "--index=0", f"--listen={NEAR}:{PORT}"]
        processes = [subprocess.Popen([*pserver, "--transport=tcp"], env=job)]
        for rank in map(str, range(TRAINERS)):
            own = {"PADDLE_TRAINER_ID": rank, "RANK": rank}
            processes.append(subprocess.Popen(args.command, env=job | own))
        for each in processes:
            stack.enter_context(each)
            stack.callback(each.kill)
        reflect(link, args.delay_ms / 1e3, processes)
    sys.exit(any(each.returncode for each in processes))


if __name__ == "__main__":
    main()
