"""Hosts made of namespaces, joined by a switch that has no way out."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from prerequisites import PATH
from waiting import Running

# Each host's first process. It reaps orphans, and ends with the test however that ends, since its
# input closes. The kernel then kills the rest of the host.
INIT = """set -e
echo "$1" >/proc/sys/kernel/hostname
mount --bind "$2" "$3"
mount --bind "$4" /etc/hosts
mount --bind "$5" /etc/resolv.conf
mount -t tmpfs none /run
mount -t tmpfs none /dev/shm
ip link set lo up
echo && read -r _
"""
SWITCH_ADDRESS = "192.0.2.254"
# A bridge would otherwise borrow that of a port, and change it as hosts come and go.
SWITCH_MAC = "02:00:00:00:00:01"
NAMESPACES = ["--net", "--uts", "--ipc", "--mount", "--pid"]


def words(*parts):
    return [str(part) for part in parts]


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


class Process(NamedTuple):
    host: str
    pid: int  # As the test sees it.
    arguments: list

    def variables(self):
        return Path(f"/proc/{self.pid}/environ").read_text(errors="replace").split("\0")

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)


class Command(Running):
    """A program that runs on a host, with both of its streams in a file."""

    def __init__(self, arguments, log, environment):
        self.log = log
        with log.open("wb") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            self.nsenter = subprocess.Popen(
                arguments, env=environment, start_new_session=True, **streams
            )

    def output(self):
        return self.log.read_text(errors="replace")

    def status(self):
        status = self.nsenter.poll()
        return 128 - status if status and status < 0 else status

    def signal(self, number):
        """Does nothing once the program has ended."""
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for program in children(self.nsenter.pid) if self.status() is None else []:
                os.kill(program, number)


class Host:
    """Has its own name, address, processes and /run. `disk` is what it sees as network.local."""

    def __init__(self, network, name, address):
        self.network, self.name, self.address = network, name, address
        self.disk = network.folder / "disks" / address
        self.disk.mkdir(parents=True)
        self.commands = []
        self.daemons = set()
        unshare = ["unshare", *NAMESPACES, "--fork", "--mount-proc", "bash", "-c", INIT, "init"]
        files = [network.hosts_file, network.resolver_file]
        arguments = words(*unshare, name, self.disk, network.local, *files)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.unshare = subprocess.Popen(arguments, env={"PATH": PATH}, **pipes)
        assert self.unshare.stdout.readline(), f"could not make the host {name}"
        (self.init,) = children(self.unshare.pid)
        self.pid_namespace = Path(f"/proc/{self.init}/ns/pid").readlink()

    def start(self, *arguments, environment=None, folder=None):
        enter = ["nsenter", "--target", self.init, *NAMESPACES]
        enter.append(f"--wdns={folder or self.network.shared}")
        log = self.network.new_log(self.name, Path(str(arguments[0])).name)
        variables = self.network.environment if environment is None else environment
        self.commands.append(Command(words(*enter, *arguments), log, variables))
        return self.commands[-1]

    def run(self, *arguments, **options):
        return self.start(*arguments, **options).wait()

    def check(self, *arguments, **options):
        """Returns the output of a command that must succeed."""
        status, output = self.run(*arguments, **options)
        assert status == 0, f"{words(*arguments)} exited with {status}:\n{output}"
        return output

    def processes(self):
        """The arguments of each live process but the first, by the id that the test sees."""
        if self.unshare.poll() is not None:
            return {}  # Another namespace may have the number of this one by now.
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (folder / "ns/pid").readlink() == self.pid_namespace:
                    line = (folder / "cmdline").read_text(errors="replace")
                    found[int(folder.name)] = line.split("\0")[:-1]
        return {pid: line for pid, line in found.items() if line and pid != self.init}

    def listens_on(self, port):
        tables = (Path(f"/proc/{self.init}/net/{name}") for name in ("tcp", "tcp6"))
        rows = (row.split() for t in tables if t.exists() for row in t.read_text().splitlines())
        return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)

    def serve(self, port, *arguments):
        daemon = self.start(*arguments)
        daemon.wait_for(lambda: self.listens_on(port), f"{arguments[0]} to listen")
        return daemon

    def close(self):
        if self.unshare.returncode is None:
            self.unshare.communicate()
        for command in self.commands:
            command.nsenter.wait()


class Network(contextlib.ExitStack):
    """All hosts see `shared`, and each has a `local` of its own. Closing it ends them all."""

    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="blockmap-")))
        self.folder.chmod(0o755)  # Pods do not run as root.
        self.shared, self.local, self.logs = (self.folder / n for n in ("shared", "local", "logs"))
        for folder in (self.shared, self.local, self.logs):
            folder.mkdir()
        self.environment = {"PATH": PATH, "HOME": str(self.local), "TMPDIR": str(self.local)}
        self.hosts, self.names = [], {"localhost": "127.0.0.1"}
        self.hosts_file = self.folder / "hosts"
        self.publish({})
        self.resolver_file = self.folder / "resolv.conf"
        self.resolver_file.write_text(f"nameserver {SWITCH_ADDRESS}\n")
        self.host_numbers, self.log_numbers = itertools.count(1), itertools.count()
        self.switch = Host(self, "switch", SWITCH_ADDRESS)
        self.callback(self.switch.close)
        self.switch.check(
            "ip", *f"link add name switch up address {SWITCH_MAC} type bridge".split()
        )
        self.switch.check("ip", "address", "add", f"{SWITCH_ADDRESS}/24", "dev", "switch")
        script = Path(__file__).with_name("name_server.py")
        name_server = self.switch.start(sys.executable, script, SWITCH_ADDRESS)
        name_server.wait_for(lambda: "listening" in name_server.output(), "the name server")

    def add_host(self, name, published=True):
        number = next(self.host_numbers)
        host = Host(self, name, f"192.0.2.{number}")
        self.callback(host.close)
        cable = f"link add port{number} up master switch type veth peer name eth0 netns {host.init}"
        # Not through the switch's start(), where the host's process id would mean nothing.
        switch = ["nsenter", "--target", str(self.switch.init), "--net"]
        subprocess.run([*switch, "ip", *cable.split()], env={"PATH": PATH}, check=True)
        host.check("sh", "-c", f"ip address add {host.address}/24 dev eth0 && ip link set eth0 up")
        self.hosts.append(host)
        if published:
            self.names[name] = host.address
            self.publish({})
        return host

    def publish(self, addresses):
        """Makes these names resolve, besides those of the hosts."""
        names = self.names | addresses
        text = "".join(f"{address} {name}\n" for name, address in names.items())
        # In place and in one write, since hosts have the file mounted and may be reading it.
        self.hosts_file.touch()
        with self.hosts_file.open("r+") as file:
            file.write(text.ljust(4096, "\n"))

    def new_log(self, host, program):
        return self.logs / f"{next(self.log_numbers):04}-{host}-{program}"

    def mark_daemons(self):
        """Whatever runs now is no leftover."""
        for host in self.hosts:
            host.daemons = set(host.processes())

    def leftovers(self):
        """What runs besides the daemons."""
        return [
            Process(host.name, pid, arguments)
            for host in self.hosts
            for pid, arguments in host.processes().items()
            if pid not in host.daemons
        ]
