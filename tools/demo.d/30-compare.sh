# shellcheck shell=bash

compare_call="SELECT * FROM tandem.compare('new', source => 'shop')"

# Only the throwaway copy is written to.
if source_is_generated; then
	heading "Drift on the target"
	psql -X -q -e -v ON_ERROR_STOP=1 -d "$(conninfo target new)" <<-'END'
		UPDATE orders SET total = total + 0.01 WHERE id IN (7, 1007);
		DELETE FROM store_001 WHERE id = 1;
		INSERT INTO store_002 (id, note) VALUES (-1, 'not from the source');
	END
fi

heading "The compare"
show "$compare_call"
job=$(ask "SELECT max(job_id) FROM tandem.jobs")
save_report "$job" compare

if source_is_generated; then
	echo
	show "SELECT table_name, kind, key, columns,
	    source_row -> 'total' AS source, target_row -> 'total' AS target
   FROM tandem.differences WHERE job_id = $job ORDER BY table_name, key"

	heading "The repair"
	show "SELECT * FROM tandem.repair($job)"
	show "$compare_call"
	[[ $(ask "SELECT equal FROM tandem.comparisons ORDER BY job_id DESC LIMIT 1") == t ]] ||
		die "the databases still differ after the repair"
fi
