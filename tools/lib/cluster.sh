# shellcheck shell=bash
#
# Throwaway clusters in a sandbox, which is a directory that holds a private
# installation.  Cluster NAME lives in $sandbox/NAME: its data, its log and
# its socket.  It listens on no TCP port, and only its owner reaches the
# socket, so any number of sandboxes can run side by side.

: "${checkout:?common.sh comes first}"

# The user's libpq settings are about other servers.
unset PGHOST PGHOSTADDR PGPORT PGUSER PGDATABASE PGSERVICE PGOPTIONS PGDATA PGTARGETSESSIONATTRS

sandbox=

# Runs a command as the user who owns the clusters.  PostgreSQL refuses to be
# root, and its stand-in cannot read root's home or the programs there.
run_as_server()
(
	cd "$sandbox" || exit
	if ((EUID == 0)); then
		exec setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups \
			env HOME="$sandbox" PATH="$sandbox/bin:/usr/bin:/bin" "$@"
	fi
	exec "$@"
)

give_to_server()
{
	if ((EUID == 0)); then
		chown -hR nobody: "$@"
	fi
}

# open_sandbox DIR: stages the extension in DIR, which must exist.
open_sandbox()
{
	sandbox=$(realpath "$1")

	# The path goes into conninfos and settings, and a socket's has 107 bytes.
	[[ $sandbox =~ ^[A-Za-z0-9_./+-]{1,70}$ ]] ||
		die "cannot keep clusters in \"$sandbox\"" \
			"Use a path of at most 70 letters, digits and _./+- characters."
	chmod 755 "$sandbox"
	stage "$sandbox"
	run_as_server "$sandbox/bin/postgres" -V >/dev/null ||
		die "cannot run $sandbox/bin/postgres" \
			"The servers' user (nobody, under root) must be able to read $sandbox" \
			"and the PostgreSQL installation."
	PATH=$sandbox/bin:$PATH
}

# Makes an empty sandbox that lasts as long as this script.
make_temporary_sandbox()
{
	sandbox=$(mktemp -d "${TMPDIR:-/tmp}/tandem.XXXXXX")
	trap remove_sandbox EXIT
	chmod 755 "$sandbox"
}

open_temporary_sandbox()
{
	make_temporary_sandbox
	open_sandbox "$sandbox"
}

# init_cluster DATA_DIRECTORY
init_cluster()
{
	quietly run_as_server initdb -D "$1" -U postgres -A trust -E UTF8 --locale=C --no-sync
}

# start_cluster NAME [SETTING]...: each SETTING is a line for postgresql.conf.
start_cluster()
{
	local home=$sandbox/$1

	mkdir -m 700 "$home"
	give_to_server "$home"
	init_cluster "$home/data"
	printf '%s\n' "listen_addresses = ''" "unix_socket_directories = '$home'" \
		"port = 5432" "${@:2}" \
		>>"$home/data/postgresql.conf"
	quietly run_as_server pg_ctl -D "$home/data" -l "$home/log" -w start ||
		die "cluster $1 did not start" "$(tail -n 20 "$home/log")"
}

# conninfo NAME [DATABASE]
conninfo()
{
	echo "host=$sandbox/$1 port=5432 user=postgres dbname=${2:-postgres}"
}

# Stops every server whose data is in the sandbox, and removes the sandbox.
remove_sandbox()
{
	local pid_file

	trap '' INT TERM HUP
	if [[ -s $sandbox/pooler/pid ]]; then
		kill -KILL "$(<"$sandbox/pooler/pid")" 2>/dev/null || true
	fi
	while IFS= read -rd '' pid_file; do
		run_as_server "$sandbox/bin/pg_ctl" -D "${pid_file%/*}" -m immediate -w stop \
			&>/dev/null || true
	done < <(find "$sandbox" -name postmaster.pid -print0 2>/dev/null)
	rm -rf "$sandbox"
}

# sql CONNINFO [PSQL_ARGUMENT]...: prints bare rows, and fails on an error.
sql()
{
	psql -XAtq -v ON_ERROR_STOP=1 -d "$@"
}

# fresh_database CLUSTER NAME
fresh_database()
{
	sql "$(conninfo "$1")" -c 'SET client_min_messages = warning' \
		-c "DROP DATABASE IF EXISTS $2 WITH (FORCE)" -c "CREATE DATABASE $2"
}

# generate_shop CLUSTER MEGABYTES: makes the database "shop".
generate_shop()
{
	echo "Generating a shop of about $2 MB ..."
	fresh_database "$1" shop
	sql "$(conninfo "$1" shop)" -v "megabytes=$2" -f "$checkout/tools/lib/shop.sql"
}

# generate_tables CLUSTER COUNT tables|partitions: makes "shop" of that many, each with a primary
# key and 20 rows.
generate_tables()
{
	local columns='(id bigint PRIMARY KEY, placed_at timestamptz, total numeric, note text)'

	fresh_database "$1" shop
	sql "$(conninfo "$1" shop)" -c 'SET synchronous_commit = off' -f - <<-SQL
		SELECT 'CREATE TABLE orders $columns PARTITION BY RANGE (id)'
		    WHERE '$3' = 'partitions' \\gexec
		SELECT format(CASE '$3' WHEN 'tables' THEN 'CREATE TABLE orders_%s $columns'
		              ELSE 'CREATE TABLE orders_%s PARTITION OF orders '
		                   'FOR VALUES FROM (%s) TO (%s)' END,
		                  t, t * 20, t * 20 + 20)
		    || format('; INSERT INTO orders_%s SELECT n, now(), n / 4.0, md5(n::text) '
		              'FROM generate_series(%s, %s) n', t, t * 20, t * 20 + 19)
		  FROM generate_series(1, $2) t \\gexec
	SQL
}

# make_control CLUSTER SOURCE TARGET
#
# Makes the database "control", which holds the extension and knows the two
# conninfos as the nodes "shop" and "new".  A conninfo may hold a password, so
# it reaches psql by the environment and not by the command line.
make_control()
{
	fresh_database "$1" control
	SHOP=$2 NEW=$3 sql "$(conninfo "$1" control)" >/dev/null <<-'END'
		\set shop `printenv SHOP`
		\set new `printenv NEW`
		SET log_min_error_statement = panic;
		CREATE EXTENSION pg_tandem;
		SELECT tandem.add_node('shop', :'shop'), tandem.add_node('new', :'new');
	END
}
