# shellcheck shell=bash

source_is_generated || return 0

heading "A store falls behind"
fresh_database source prices
prices=$(conninfo source prices)
sql "$prices" -c 'CREATE TABLE price (id int PRIMARY KEY, cents int)' \
	-c 'INSERT INTO price SELECT n, 100 FROM generate_series(1, 1000) n'
ask "SELECT tandem.add_node('prices', '$prices')" >/dev/null
show "SELECT tandem.create_stream('prices', source => 'prices',
    split_after => '2 s', merge_within => '1 s')" -o /dev/null
for store in north south; do
	fresh_database target "$store"
	ask "SELECT tandem.add_node('$store', '$(conninfo target "$store")')" >/dev/null
	show "SELECT tandem.add_destination('prices', '$store')" -o /dev/null
done

# Raises prices until the query is true.
raise_prices_until()
{
	local deadline=$((SECONDS + 60))

	until [[ $(ask "$1") == t ]]; do
		((SECONDS < deadline)) || die "this did not come true: $1"
		sql "$prices" -c 'UPDATE price SET cents = cents + 1'
		sleep 0.1
	done
}

printf '\n%s\n\n' 'The store "south" is switched off, and prices go on changing.'
sql "$(conninfo target)" -c 'ALTER DATABASE south ALLOW_CONNECTIONS false' \
	-c "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'south'" >/dev/null
raise_prices_until "SELECT is_split FROM tandem.destinations WHERE target = 'south'"
show "SELECT target, state, is_split, lag FROM tandem.destinations
    WHERE stream = 'prices' ORDER BY 1"

printf '%s\n\n' 'It is switched on again.'
sql "$(conninfo target)" -c 'ALTER DATABASE south ALLOW_CONNECTIONS true'
raise_prices_until "SELECT NOT is_split FROM tandem.destinations WHERE target = 'south'"
show "SELECT target, action, automatic, lag, threshold, status
    FROM tandem.split_merge WHERE stream = 'prices' ORDER BY happened_at"

ask "SELECT tandem.catch_up('prices')" >/dev/null
total='SELECT count(*), sum(cents) FROM price'
for store in north south; do
	[[ $(sql "$(conninfo target "$store")" -c "$total") == "$(sql "$prices" -c "$total")" ]] ||
		die "$store has other prices"
done
echo "Both stores have the present prices."
ask "SELECT tandem.drop_stream('prices')" >/dev/null
