# shellcheck shell=bash
#
# The way from a contender to a cluster: its own socket or, with DELAY_MS, a
# relay that adds that many milliseconds to each round trip.

: "${checkout:?common.sh comes first}"

want_link()
{
	[[ -n ${DELAY_MS-} ]] || return 0
	require_count DELAY_MS "$DELAY_MS" 1000
	want libipc-run-perl perl -MIPC::Run -e 1
}

# link_host CLUSTER
link_host()
{
	echo "${sandbox:?}/$1${DELAY_MS:+/link}"
}

# link_conninfo CLUSTER DATABASE
link_conninfo()
{
	conninfo "$1${DELAY_MS:+/link}" "$2"
}

# start_links CLUSTER...: a relay ends when its input does, which is with this shell.
start_links()
{
	local name socket orders

	[[ -n ${DELAY_MS-} ]] || return 0
	for name; do
		socket=$(link_host "$name")/.s.PGSQL.5432
		mkdir "${socket%/*}"
		# shellcheck disable=SC2034
		exec {orders}> >(exec perl -I"$checkout/t/lib" -MTandemTest::Proxy \
			-e 'TandemTest::Proxy::serve(@ARGV)' \
			"$socket" "$sandbox/$name/.s.PGSQL.5432" "$DELAY_MS")
		until [[ -S $socket ]]; do
			kill -0 $! || die "the relay to cluster $name did not start"
			sleep 0.02
		done
		give_to_server "${socket%/*}"
	done
}
