# shellcheck shell=bash

heading "The copy"
if source_is_generated; then
	show "SELECT * FROM tandem.copy('new', source => 'shop')"
else
	# The throwaway cluster has none of the user's roles.
	show "SELECT * FROM tandem.copy('new', source => 'shop', owners => false)"
fi

job=$(ask "SELECT max(job_id) FROM tandem.jobs")
ask "SELECT format('Copied %s rows, %s, in %s s: %s a second.', rows, pg_size_pretty(bytes),
                   round(seconds, 1), pg_size_pretty(round(bytes / seconds)))
       FROM tandem.jobs, extract(epoch FROM finished_at - started_at) seconds
      WHERE job_id = $job"
save_report "$job" copy
