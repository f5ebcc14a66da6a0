# shellcheck shell=bash
#
# What the benchmarks of streams share.

# pgbench_backlog CHANGES ROUND: prints the statements of pgbench's own script at scale 2, without a
# client to wait for.
pgbench_backlog()
{
	cat <<-SQL
		DO \$\$ DECLARE a int; t int; b int; d int; BEGIN
		    PERFORM setseed(1.0 / $2);
		    FOR i IN 1 .. $1 / 4 LOOP
		        a = 1 + floor(random() * 200000);
		        t = 1 + floor(random() * 20);
		        b = 1 + floor(random() * 2);
		        d = floor(random() * 10001) - 5000;
		        UPDATE pgbench_accounts SET abalance = abalance + d WHERE aid = a;
		        UPDATE pgbench_tellers SET tbalance = tbalance + d WHERE tid = t;
		        UPDATE pgbench_branches SET bbalance = bbalance + d WHERE bid = b;
		        INSERT INTO pgbench_history VALUES (t, b, a, d, current_timestamp);
		        COMMIT;
		    END LOOP;
		END \$\$;
	SQL
}

# await_mark CONNINFO MARK
#
# Transactions arrive in order, so the mark is the last of the backlog.  The
# wait commits, as a snapshot that lasted would keep dead rows from being pruned.
await_mark()
{
	sql "$1" -c "SET statement_timeout = '20 min'" \
		-c "DO \$\$ BEGIN WHILE NOT EXISTS (SELECT FROM marks WHERE id = $2)
		    LOOP COMMIT; PERFORM pg_sleep(0.005); END LOOP; END \$\$"
}

# fingerprint CONNINFO: prints each table's count and checksum.
fingerprint()
{
	sql "$1" <<-'SQL'
		SELECT format($$SELECT %1$L, count(*), sum(hashtextextended(t::text, 0)) FROM %1$I t$$,
		    tablename)
		  FROM pg_tables WHERE schemaname = 'public' ORDER BY tablename
		\gexec
	SQL
}
