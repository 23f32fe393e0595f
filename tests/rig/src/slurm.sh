# Usage: [ROOT]
# Prepares the laptop's namespaces, which the hosts inherit. ROOT has the unpacked packages of another Slurm.
set -e
if [ -n "${1-}" ]; then
  mount -t overlay -o "lowerdir=$1/usr:/usr" overlay /usr
  # It would also find the installed version's plugins.
  for plugins in /usr/lib/*/slurm-wlm; do mount --bind "$1$plugins" "$plugins"; done
fi
mount -t devpts -o newinstance,gid=5,mode=620 devpts /dev/pts
# Slurm must not see this computer's cgroups.
mount -t tmpfs -o ro tmpfs /sys/fs/cgroup
mount -t tmpfs -o mode=755 tmpfs /etc/slurm
mkdir -m 755 /run/munge /run/slurm
cd /run/slurm
ln -s /dev/null gpu0
ln -s /dev/zero gpu1
echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf
echo 'NodeName=host3 Name=gpu File=/run/slurm/gpu[0-1]' >/etc/slurm/gres.conf
cat >/etc/slurm/slurm.conf <<'END'
ClusterName=campus
SlurmctldHost=host1
SlurmUser=root
MailProg=/bin/true
StateSaveLocation=/run/slurm/state
SlurmctldPidFile=/run/slurm/controller.pid
SlurmctldLogFile=/run/slurm/controller.log
SlurmdSpoolDir=/run/slurm/%n
SlurmdPidFile=/run/slurm/%n.pid
SlurmdLogFile=/run/slurm/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
DefMemPerCPU=1000
GresTypes=gpu
KillWait=10
NodeName=host2 CPUs=4 RealMemory=8000
NodeName=host3 CPUs=4 RealMemory=8000 Gres=gpu:2
PartitionName=batch Nodes=ALL Default=YES PriorityTier=2 PreemptMode=OFF MaxTime=2-0
PartitionName=scavenger Nodes=ALL PriorityTier=1
END
(umask 077 && head -c 64 /dev/urandom >/run/munge/key)
munged --key-file=/run/munge/key --log-file=/run/munge/log --pid-file=/run/munge/pid --seed-file=/run/munge/seed
