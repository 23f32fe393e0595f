command -v squeue >/dev/null || . /etc/profile </dev/null &>/dev/null
command -v squeue >/dev/null || exit 127
# Those of a job that this runs in would apply to other jobs, and the user's own would change what is listed.
for name in $(compgen -e); do
  case $name in SLURM_CONF*) ;; SLURM* | SQUEUE_* | SINFO_* | SCANCEL_* | SRUN_*) unset "$name" ;; esac
done
