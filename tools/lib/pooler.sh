# shellcheck shell=bash
#
# A PgBouncer in transaction mode, with the one database "shop".  It lives in $sandbox/pooler as a
# cluster would, so "conninfo pooler shop" leads through it, and it ends with the sandbox.

: "${checkout:?common.sh comes first}"

# Debian keeps it off an ordinary user's PATH.
find_pooler()
{
	PATH=$PATH:/usr/sbin command -v pgbouncer
}

want_pooler()
{
	want pgbouncer find_pooler
}

# pooler_entry CLUSTER DATABASE: prints the line of the pooler's file that leads there.
pooler_entry()
{
	echo "shop = host=${sandbox:?}/$1 port=5432 dbname=$2"
}

# point_pooler CLUSTER DATABASE: edits the pooler's file, and does not reload it.
point_pooler()
{
	local home=$sandbox/pooler

	cat >"$home/pgbouncer.ini" <<-END
		[databases]
		$(pooler_entry "$@")

		[pgbouncer]
		pool_mode = transaction
		admin_users = postgres
		auth_type = trust
		auth_file = $home/users
		unix_socket_dir = $home
		listen_port = 5432
		logfile = $home/log
		pidfile = $home/pid
	END
}

# start_pooler CLUSTER DATABASE
start_pooler()
{
	local home=$sandbox/pooler deadline=$((SECONDS + 30))

	mkdir -m 700 "$home"
	echo '"postgres" ""' >"$home/users"
	point_pooler "$@"
	give_to_server "$home"
	quietly run_as_server "$(find_pooler)" -d "$home/pgbouncer.ini" || die "PgBouncer did not start"
	until sql "$(conninfo pooler pgbouncer)" -c 'SHOW VERSION' &>/dev/null; do
		((SECONDS < deadline)) || die "PgBouncer did not start" "$(tail -n 20 "$home/log")"
		sleep 0.1
	done
}

# start_pgbench ARGUMENT...: runs pgbench through the pooler until stop_pgbench.
start_pgbench()
{
	pgbench -n -T 86400 "$@" "$(conninfo pooler shop)" &>"$sandbox/pgbench.out" &
	pgbench_pid=$!
}

# Lets pgbench finish its transactions and its log, and fails if any of its clients saw an error.
stop_pgbench()
{
	# To pgbench, this signal says that its time is up.
	if ! kill -ALRM "$pgbench_pid" || ! wait "$pgbench_pid" ||
		grep -q 'failed transactions: [1-9]' "$sandbox/pgbench.out"; then
		die "a client of pgbench saw an error" "$(<"$sandbox/pgbench.out")"
	fi
}
