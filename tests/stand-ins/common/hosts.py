"""The rig's SSH hosts, as the computers behind a cloud's machines."""

import itertools
import shutil
import subprocess
from pathlib import Path

USER, USER_ID = "rig", 4343


class Host:
    """With no directory it is only an address, at which nothing answers."""

    def __init__(self, ip, directory=None):
        self.ip, self.directory, self.external = ip, directory, None

    def run(self, script):
        if self.directory:
            pid = (self.directory / "pid").read_text().strip()
            subprocess.run(["nsenter", "--all", "--target", pid, "bash", "-ec", script], check=True)

    def accept(self, keys):
        """Each key has the name of its user and a colon before it."""
        if self.directory:
            own = [key.split(":", 1)[1] for key in keys if key.startswith(f"{USER}:")]
            (self.directory / "home/.ssh/authorized_keys").write_text("\n".join([*own, ""]))

    def boot(self, keys, external, variables):
        self.accept(keys)
        if self.directory:
            exports = "".join(f"export {name}={value}\n" for name, value in variables.items())
            (self.directory / "home/.profile").write_text(exports)
        if external:
            network, _, number = self.ip.rpartition(".")
            self.external = f"{network}.{int(number) + 100}"
            self.run(f"ip addr replace {self.external}/24 dev eth0")

    def halt(self):
        self.accept([])
        self.run(f"for _ in 1 2 3; do pkill -KILL -u {USER} || break; done")
        self.external = None

    def wipe(self):
        """The next machine on it has a new disk, and a new host key."""
        self.halt()
        self.run("find /home/rig /tmp /var/tmp /dev/shm -mindepth 1 -delete")
        self.run("rm /etc/ssh/key*; ssh-keygen -qt ed25519 -N '' -f /etc/ssh/key")
        if self.directory:
            home = self.directory / "home"
            (home / ".ssh").mkdir()
            (home / ".ssh/authorized_keys").touch()
            (home / ".bashrc").touch()
            for path in [home / ".ssh", home / ".ssh/authorized_keys", home / ".bashrc"]:
                shutil.chown(path, USER_ID, USER_ID)


class Pool:
    def __init__(self, hosts):
        self.free = [Host(ip, Path(directory)) for ip, directory in hosts]
        self.numbers, self.taken = itertools.count(), {}
        for host in self.free:
            host.accept([])

    def take(self, name, count, real=True):
        def one():
            network, number = divmod(next(self.numbers), 100)
            return self.free.pop(0) if real and self.free else Host(f"10.89.{network}.{number + 1}")

        self.taken[name] = [one() for _ in range(count)]
        return self.taken[name]

    def give_back(self, name):
        for host in self.taken.pop(name, []):
            host.wipe()
            if host.directory:
                self.free = sorted([*self.free, host], key=lambda one: one.ip)

    def owner(self, ip):
        owners = (name for name, hosts in self.taken.items() if ip in [one.ip for one in hosts])
        return next(owners, None)
