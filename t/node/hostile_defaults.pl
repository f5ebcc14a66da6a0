# Test that unusual default settings on the source, the target and the extension's database do not
# affect a compare, a repair, a stream, a router or a cutover.  Only the text that a mask prints
# may differ.  The settings belong to one role, so that the test's own queries do not run under
# them.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(compare_call verdict repair);
use TandemTest::Jobs    qw(block_tasks wait_until_blocked unblock);
use TandemTest::Streams qw(catch_up);
use TandemTest::Routes  qw(routing_cluster);
use Test::More;

my $cluster = routing_cluster();
my $admin = new_database($cluster, 'postgres');

my @timeouts = qw(statement_timeout idle_in_transaction_session_timeout idle_session_timeout);
push @timeouts, 'transaction_timeout' if $admin->query('SHOW server_version_num') >= 170_000;

my @everywhere = (
	(map { "$_ = '2s'" } @timeouts),
	'lock_timeout = 1',
	'extra_float_digits = -10',
	'bytea_output = escape',
	'array_nulls = off',
	'xmloption = document',
	'standard_conforming_strings = off',
	'backslash_quote = off',
	'quote_all_identifiers = on',
	'transform_null_equals = on',
	'default_transaction_isolation = serializable',
	'default_transaction_deferrable = on',
	'search_path = trap, pg_catalog, public',
	'synchronous_commit = off');
my %own = (
	source => [
		q{DateStyle = 'SQL, DMY'},
		'IntervalStyle = sql_standard',
		q{TimeZone = 'Asia/Kolkata'},
		'default_transaction_read_only = on'
	],
	target => [
		q{DateStyle = 'Postgres, MDY'},
		'IntervalStyle = iso_8601',
		q{TimeZone = 'America/Lima'},
		'client_encoding = SQL_ASCII'
	],
	host => [
		q{DateStyle = 'German'},
		'IntervalStyle = postgres_verbose',
		q{TimeZone = 'Pacific/Apia'},
		'default_transaction_read_only = on'
	]);
$admin->query(
	join ';',
	'CREATE ROLE awkward SUPERUSER LOGIN',
	map { "ALTER ROLE awkward SET $_" } @everywhere);

my $trapped = q{LANGUAGE plpgsql AS 'BEGIN RAISE ''trapped''; END'};
my $traps = join ";\n", 'CREATE SCHEMA trap',
  (map { "CREATE VIEW trap.$_ AS SELECT" }
	  qw(pg_class pg_attribute pg_namespace pg_locks pg_stat_activity pg_replication_slots)),
  ( map { "CREATE FUNCTION trap.$_ RETURNS text $trapped" } 'set_config(text, text, bool)',
	'current_setting(text)', 'version()', 'pg_backend_pid()'),
  map {
	(   "CREATE FUNCTION trap.equal($_, $_) RETURNS bool $trapped",
		"CREATE OPERATOR trap.= (LEFTARG = $_, RIGHTARG = $_, FUNCTION = trap.equal)")
  } qw(oid name text date);

# The regclass column makes the rows travel as text, and "keyless" is matched by it.
my $rows = <<'SQL';
SELECT date '2024-01-02' + n, n % 2, timestamptz '2024-03-04 05:06+00' + n * interval '1 day',
  n * interval '-1 day -2 hours',
  0.1::float8 * n + 0.2, '\x005c27'::bytea, '{NULL,"NULL"}'::text[], xml 'text <b/>',
    'Ærø \ ''ÿ'' ' || n, 'pg_class'::regclass
SQL
my $tables = <<'SQL';
CREATE TABLE keyless (day date, store int, moment timestamptz, span interval,
  ratio float8, raw bytea, words text[],
  fragment xml, "é" text, relation regclass);
CREATE TABLE "größe" (LIKE keyless, PRIMARY KEY (day));
CREATE TABLE filtered (LIKE keyless, PRIMARY KEY (day));
CREATE TABLE listed (LIKE keyless, PRIMARY KEY (day));
CREATE TABLE notes (id serial PRIMARY KEY, day date REFERENCES "größe" ON DELETE CASCADE);
SQL
my $empty = 'TRUNCATE "größe", keyless, filtered, listed, notes;';
my $fill = <<"SQL";
INSERT INTO "größe" $rows FROM generate_series(1, 20) n;
INSERT INTO keyless TABLE "größe";
INSERT INTO filtered TABLE "größe";
INSERT INTO listed TABLE "größe";
INSERT INTO notes (day) SELECT day FROM "größe";
SQL
my $changes = join '', map { <<"SQL" } '"größe"', 'keyless', 'filtered';
INSERT INTO $_ $rows FROM generate_series(21, 30) n;
UPDATE $_ SET ratio = ratio + 1e-15, span = -span, "é" = 'ñ\\' WHERE day < '2024-01-08';
UPDATE $_ SET store = 1 - store, moment = moment + '10 days'
  WHERE day BETWEEN '2024-01-09' AND '2024-01-14';
DELETE FROM $_ WHERE day BETWEEN '2024-01-15' AND '2024-01-17';
SQL

# A mask is the user's SQL, so it prints values as the source does for the node's role.
my $mask = <<'SQL';
CREATE FUNCTION pg_temp.mask(r filtered) RETURNS text LANGUAGE sql
  SET DateStyle = 'SQL, DMY' SET IntervalStyle = sql_standard
    SET extra_float_digits = -10 SET bytea_output = escape
  AS $$SELECT concat(r.day, r.span, r.ratio, r.raw, 'ß')$$;
SQL
my %routed = (
	'"größe"' => 'SELECT * FROM "größe" WHERE store = 1',
	keyless => 'SELECT * FROM keyless WHERE store = 1',
	listed => 'SELECT listed.* FROM listed JOIN "größe" g USING (day) WHERE g.store = 1',
	notes => 'SELECT notes.* FROM notes JOIN "größe" USING (day) WHERE store = 1',
	filtered => $mask
	  . q{SELECT day, store, moment, span, ratio, raw, words, fragment,
	        pg_temp.mask(filtered), relation}
	  . q{ FROM filtered WHERE moment > '2024-03-12 12:00+00' AND span > '-25 days'});

sub sorted_rows
{
	my ($database, $query) = @_;

	return join "\n", sort split /\n/, $database->query($query);
}

sub hostile_database
{
	my ($name, $side, $encoding) = @_;
	my $database =
	  new_database($cluster, $name, "ENCODING $encoding LOCALE 'C' TEMPLATE template0");

	$database->query(join ';', $traps,
		map { "ALTER ROLE awkward IN DATABASE $name SET $_" } @{ $own{$side} });
	return $database;
}

# Returns once some session of the extension has met the condition for longer than the timeouts.
sub outlast
{
	my ($condition) = @_;

	return $admin->wait_for(
		"SELECT count(*) > 0 FROM pg_stat_activity
		   WHERE usename = 'awkward' AND $condition AND now() - state_change > '2.5 s'"
	);
}

# Runs a call of the host while a table of the target is locked, and returns what it says.
sub behind_lock
{
	my ($caller, $target, $table, $sql) = @_;
	my $lock_holder = $target->session;

	$lock_holder->query("BEGIN; LOCK $table IN EXCLUSIVE MODE");

	my $call = $caller->background($sql);
	outlast(q{wait_event = 'relation'});
	$lock_holder->finish;
	my $result = $call->finish;
	return $result->{ok} ? $result->{out} : $result->{err};
}

for my $encodings ([qw(LATIN1 UTF8 UTF8)], [qw(UTF8 LATIN1 LATIN1)])
{
	my ($from, $to, $between) = @$encodings;
	my $prefix = lc $from;
	my $source = hostile_database("${prefix}_source", source => $from);
	my $target = hostile_database("${prefix}_target", target => $to);
	my $store = hostile_database("${prefix}_store", target => $to);
	my $host = hostile_database("${prefix}_host", host => $between);

	# The caller's own timeouts are its own affair.
	my $caller = $host->with(
		user => 'awkward',
		options => join ' ',
		map { "-c $_=0" } @timeouts, 'lock_timeout');
	my $define = sub { $caller->query("BEGIN READ WRITE; $_[0]; COMMIT") };
	my $node = sub {
		'SELECT tandem.add_node('
		  . join(', ', map { literal($_) } $_[0], $_[1]->with(user => 'awkward')->conninfo, 1,
			$_[2])
		  . ')';
	};
	my $of = q{source => 'source'};

	$source->query($tables . $fill);
	$define->(
		join ';',
		'CREATE EXTENSION pg_tandem',
		$node->(source => $source),
		$node->(target => $target, 'everything'),
		$node->(store => $store, 'stores'));
	$define->(<<"SQL");
SELECT tandem.route_by_column('stores', '{größe, keyless}', 'store', $of);
SELECT tandem.route_by_lookup('stores', '{listed}', 'day', 'größe', 'day', 'store', $of);
SELECT tandem.route_by_parent('stores', '{notes}', 'größe', $of);
SELECT tandem.route_by_filter('stores', '{filtered}',
  \$\$r.moment > '2024-03-12 12:00+00' AND r.span > '-25 days' AND r."é" > 'Æ'\$\$, $of);
SELECT tandem.map_table('stores', 'filtered',
  expressions => '{"é": "concat(day, span, ratio, raw, ''ß'')"}', $of)
SQL

	$caller->query("SELECT tandem.copy('target', $of)");
	same_data($source, $target, definitions => 1, name => "$from to $to: a copy");
	is(verdict($caller, 'target', $of), 't|0|0|0|0', '... is equal');

	$source->query($changes);
	my $blocker = block_tasks($host, q{NEW.state = 'running' AND NEW.phase = 'narrow'});
	my $job = $caller->query('SELECT job_id FROM ' . compare_call('target', $of, 'wait => false'));
	wait_until_blocked($host);
	outlast(q{state = 'idle in transaction'});
	unblock($blocker);
	$caller->query("SELECT tandem.wait($job)");
	is( $caller->query(
			"SELECT missing, extra, changed FROM tandem.comparisons WHERE job_id = $job"),
		'41|23|22',
		'a compare finds what differs');
	is( behind_lock(
			$caller, $target,
			'keyless', "SELECT inserted, deleted, updated FROM tandem.repair($job)"),
		'41|23|22',
		'a repair removes the differences');
	same_data($source, $target);

	$target->query($empty);
	$source->query($empty . $fill);
	$caller->query("SELECT tandem.create_stream('s', full_identity => true, $of)");
	$caller->query("SELECT tandem.add_destination('s', '$_')") for qw(target store);

	catch_up($caller);
	my $lock_holder = $target->session;
	$lock_holder->query('BEGIN; LOCK keyless IN EXCLUSIVE MODE');
	$source->query($changes);
	outlast(q{wait_event = 'relation'});
	$lock_holder->finish;
	catch_up($caller);
	same_data($source, $target, rows_only => 1, name => 'a stream');

	for my $table (sort keys %routed)
	{
		is( sorted_rows($store, "TABLE $table"),
			sorted_rows($source, $routed{$table}) || 'no rows to compare',
			"a routed stream: $table");
	}
	is(verdict($caller, 'store', $of), 't|0|0|0|0', '... is equal');

	$source->query(
		q{INSERT INTO notes (day) VALUES ('2024-01-03'); SELECT lo_from_bytea(4711, '\x005c27')});
	unlike(behind_lock($caller, $target, 'pg_largeobject', q{SELECT tandem.cutover('s', 'target')}),
		qr/ERROR/, 'a cutover');
	same_data($source, $target);
	$caller->query(q{SELECT tandem.drop_stream('s')});
}

unlike(
	PostgreSQL::Test::Utils::slurp_file($cluster->logfile),
	qr/ERROR: +trapped/,
	'nothing on the search path was called');

done_testing();
