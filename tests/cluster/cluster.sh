#!/bin/bash
# A one-node Slurm cluster in a scratch folder. It needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
#
#   cluster.sh start FOLDER
#   PATH=FOLDER/bin:$PATH sinfo
#   cluster.sh stop FOLDER
#
# It has a network of its own, with nothing but loopback, as srun listens on every address whatever slurm.conf says.
# It has process ids of its own too, so that ending its first process ends every daemon and job.
set -euo pipefail
PATH=$PATH:/usr/sbin
[ $# = 2 ] || { echo "usage: $0 start|stop FOLDER" >&2; exit 2; }
folder=$(realpath -m "$2")
export SLURM_CONF=$folder/slurm.conf

configure() {
    mkdir -p "$folder"/{bin,state,spool}
    mungekey --create --force --keyfile "$folder/munge.key"
    cat > "$SLURM_CONF" <<EOF
ClusterName=scratch
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$folder/munge.socket,cred_expire=10  # A requeued job waits this many seconds.
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
PlugStackConfig=$folder/plugstack.conf
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=2048
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=1
JobAcctGatherParams=OverMemoryKill
JobRequeue=0
KillWait=2
MaxArraySize=2
MessageTimeout=5
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2 RealMemory=8192
PartitionName=main Nodes=ALL Default=YES MaxTime=1-0 PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
EOF
}

# Commands that enter the cluster's network. A job is there already.
wrap_commands() {
    for name in sacct sbatch scancel scontrol sinfo squeue srun ss; do
        cat > "$folder/bin/$name" <<EOF
#!/bin/sh
export SLURM_CONF='$SLURM_CONF'
[ -n "\$SLURMD_NODENAME" ] && exec $(command -v $name) "\$@"
exec nsenter --net=/proc/$1/ns/net $(command -v $name) "\$@"
EOF
        chmod +x "$folder/bin/$name"
    done
}

serve() {
    ip link set lo up
    ip address add 127.0.0.2/8 dev lo  # With only 127.0.0.1, glibc tells Slurm that there is no IPv4.
    munged --force --key-file "$folder/munge.key" --socket "$folder/munge.socket" --pid-file "$folder/munged.pid" \
        --seed-file "$folder/munge.seed" --log-file "$folder/munged.log"
    slurmctld -D -c &> "$folder/slurmctld.log" &
    slurmd -D &> "$folder/slurmd.log" &
    wait
}

is_up() {
    [ -f "$folder/pid" ] && grep -qsF -- "$folder" "/proc/$(cat "$folder/pid")/cmdline"
}

stop() {
    if is_up; then kill -KILL "$(cat "$folder/pid")"; fi
    rm -f "$folder/pid"
}

start() {
    if is_up; then echo "a cluster is running in $folder" >&2; exit 1; fi
    configure
    unshare --net --pid --mount-proc --kill-child "$BASH" "$0" serve "$folder" &> "$folder/serve.log" < /dev/null &
    echo $! > "$folder/pid"
    wrap_commands $!
    for _ in {1..30}; do
        sleep 1
        is_up || break
        [ "$("$folder/bin/sinfo" --noheader --partition=main --format=%T 2> /dev/null)" = idle ] && return
    done
    stop
    tail "$folder"/*.log >&2
    echo "the cluster did not start" >&2
    exit 1
}

case $1 in
    start | stop | serve) "$1" ;;
    *) echo "usage: $0 start|stop FOLDER" >&2; exit 2 ;;
esac
