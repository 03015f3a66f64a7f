"""OpenSSH servers with keys of their own, and the client's configuration for them."""

from prerequisites import PATH

SSH_PROGRAMS = ["sshd", "ssh", "ssh-keygen"]


def start_sshd(client, ports):
    """Starts a server on each host of `ports`. Returns the ssh command that gets into them."""
    network = client.network
    folder = network.folder / "ssh"
    folder.mkdir()
    for key in ("host_key", "user_key"):
        client.check("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    (folder / "known_hosts").write_text(f"cluster {(folder / 'host_key.pub').read_text()}")
    (folder / "ssh_config").write_text(f"""
        IdentityFile {folder}/user_key
        IdentitiesOnly yes
        HostKeyAlias cluster
        UserKnownHostsFile {folder}/known_hosts
        StrictHostKeyChecking yes
        # The default one takes much longer.
        KexAlgorithms curve25519-sha256
    """)
    (folder / "sshd_config").write_text(f"""
        HostKey {folder}/host_key
        AuthorizedKeysFile {folder}/user_key.pub
        AuthenticationMethods publickey
        StrictModes no
        PidFile none
        PermitUserRC no
        SetEnv HOME={network.local} TMPDIR={network.local} PATH={PATH}
    """)
    # sshd would refuse even a key if this machine's root had a locked password.
    (folder / "shadow").write_text("root:*:::::::\n")
    for host, port in ports.items():
        host.check("mount", "--bind", folder / "shadow", "/etc/shadow")
        host.check("mkdir", "/run/sshd")
        host.serve(port, "/usr/sbin/sshd", "-D", "-e", "-p", port, "-f", folder / "sshd_config")
    return f"ssh -F {folder}/ssh_config"
