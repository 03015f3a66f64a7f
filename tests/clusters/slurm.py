"""A Slurm cluster: a head, the node cpu1 in the partition cpu, and gpu1 in the partition gpu."""

import os

SLURM_PROGRAMS = ["munged", "slurmctld", "slurmd", "srun", "sbatch", "scontrol", "scancel", "sinfo"]
GPUS = 4


def configuration(folder):
    return f"""
        ClusterName=test
        SlurmctldHost=head
        SlurmUser=root
        StateSaveLocation={folder}/state
        SlurmdSpoolDir=/run/slurmd
        SlurmctldPidFile=/run/slurmctld.pid
        SlurmdPidFile=/run/slurmd.pid
        # A requeued job is held back until its credentials have expired.
        AuthInfo=socket=/run/munge.socket,cred_expire=10
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        MpiDefault=none
        MailProg=/bin/true
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU_Memory
        DefMemPerCPU=100
        # Only the backfill scheduler starts heterogeneous jobs.
        SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0
        # The nodes claim more than this machine has.
        SlurmdParameters=config_overrides
        GresTypes=gpu
        NodeName=cpu1 CPUs=16 RealMemory=16000
        NodeName=gpu1 CPUs=16 RealMemory=16000 Gres=gpu:{GPUS}
        PartitionName=all Nodes=cpu1,gpu1 Default=YES
        PartitionName=cpu Nodes=cpu1
        PartitionName=gpu Nodes=gpu1
    """


def start_slurm(network):
    """Returns the head, once the nodes are idle."""
    head, *nodes = hosts = [network.add_host(name) for name in ("head", "cpu1", "gpu1")]
    folder = network.folder / "slurm"
    (folder / "state").mkdir(parents=True)
    (folder / "slurm.conf").write_text(configuration(folder))
    (folder / "gres.conf").write_text(f"NodeName=gpu1 Name=gpu File=/run/gpu[0-{GPUS - 1}]\n")
    network.environment["SLURM_CONF"] = str(folder / "slurm.conf")
    key = folder / "munge.key"
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    for host in hosts:
        files = [f"--{name}-file=/run/munge.{name}" for name in ("pid", "seed")]
        # --force accepts a key below a folder that all may write to, such as /tmp.
        flags = ["--foreground", "--force", "--socket=/run/munge.socket", f"--key-file={key}"]
        munged = host.start("munged", *flags, *files)
        munged.wait_for(lambda log=munged: "work thread" in log.output(), "munged to serve")
    controller = head.serve(6817, "slurmctld", "-D")
    for index in range(GPUS):
        nodes[1].check("ln", "-s", "/dev/null", f"/run/gpu{index}")
    for node in nodes:
        node.serve(6818, "slurmd", "-D")
    controller.wait_for(
        lambda: set(head.check("sinfo", "--noheader", "--format=%T").split()) == {"idle"},
        "idle nodes",
    )
    return head
