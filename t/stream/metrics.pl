# Test the view metrics and destinations.state_since, above all that nothing unknown passes for
# healthy, and test what a member of pg_monitor can see and do.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Backups qw(new_standby wait_for_replay on_cluster);
use TandemTest::Jobs    qw(new_target block_inserts wait_until_blocked unblock);
use TandemTest::Streams qw(new_host wait_for_state catch_up);

my $home = new_cluster('home');
my $away = new_cluster('away', wal_level => 'logical');
my $host = new_host($home, 'host',
	'CREATE ROLE watcher LOGIN IN ROLE pg_monitor; CREATE ROLE other LOGIN SUPERUSER');
my $TABLES = 'CREATE TABLE item (id int PRIMARY KEY, note text);
  CREATE TABLE tag (id int PRIMARY KEY); CREATE TABLE aside (id int PRIMARY KEY);';
my $source = new_target($host, $away, 'shop', "$TABLES INSERT INTO item VALUES (1)");
my $target = new_target($host, $home, 'mirror', $TABLES);
my $watcher = $host->with(user => 'watcher');

# Returns a query for the metrics of stream "s", each as 0, 1, + for anything higher, or ? for null.
# "lag_bytes" and "retained_bytes" depend on the source's own activity, so are only + or ?.
sub shown
{
	my @metrics = @_;

	return <<"SQL";
SELECT string_agg(CASE WHEN value IS NULL THEN '?' WHEN metric ~ 'bytes' THEN '+'
                       WHEN value IN (0, 1) THEN value::text ELSE '+' END, ' ' ORDER BY n)
  FROM unnest(string_to_array('@metrics', ' ')) WITH ORDINALITY wanted(metric, n)
  JOIN tandem.metrics USING (metric) WHERE owner = 'postgres'::regrole
SQL
}

my $HEALTH = shown(qw(stream_up destination_up lag_seconds lag_bytes retained_bytes));

sub health_becomes
{
	my ($expected, $name) = @_;

	return ok($watcher->wait_for($HEALTH, $expected), $name);
}

sub value_is
{
	my ($metric, $condition) = @_;

	return "SELECT value $condition FROM tandem.metrics WHERE metric = '$metric'";
}

sub now
{
	return literal($host->query('SELECT clock_timestamp()'));
}

sub state_since
{
	return literal($watcher->query('SELECT state_since FROM tandem.destinations'));
}

sub began_after
{
	my ($time, $state, $name) = @_;

	return is(
		$watcher->query(
			"SELECT state, state_since BETWEEN $time AND clock_timestamp() FROM tandem.destinations"
		),
		"$state|t",
		$name);
}

sub metric_names
{
	return $watcher->query(
		q{SELECT string_agg(DISTINCT metric COLLATE "C", ' ') FROM tandem.metrics});
}

$host->query(
	q{SELECT tandem.create_stream('s', source => 'shop', exclude => '{aside}', split_after => '0')}
);
health_becomes('1 +', 'a stream without destinations shows its slot');
is(metric_names(), 'failover_ready retained_bytes seconds_since_report stream_up', '... only');

my $blocker = block_inserts($target, 'item', 'true');
my $time = now();

$host->query(q{SELECT tandem.add_destination('s', 'mirror', workers => 1, wait => false)});
wait_until_blocked($target);
health_becomes('1 0 ? ? +', 'the lag of a first load is unknown');
began_after($time, 'copying', '... and its state is new');
$time = now();
unblock($blocker);
health_becomes('1 1 0 + +', 'a healthy destination');
began_after($time, 'streaming', '... streams since the end of the load');

my ($table) = slurp_file('docs/monitoring.md') =~ /^\| Metric \|(.*?)\n\n/ms;

is(metric_names(), join(' ', sort $table =~ /^\| `(\w+)`/mg), 'the manual lists every metric');

# Only a compare of all the stream's rows verifies it.
sub verifies
{
	my ($arguments, $equal, $caller) = @_;
	my $VERIFIED = 'SELECT verified_at FROM tandem.destination';
	my $before = $host->query($VERIFIED);
	my $verdict =
	  ($caller // $host)
	  ->query(
		"SELECT equal FROM tandem.compare('mirror', source => 'shop', workers => 1$arguments)");

	die "the compare with \"$arguments\" has the verdict $verdict\n" if $verdict ne $equal;
	return $host->query($VERIFIED) ne $before;
}

my $since = state_since();

ok(!verifies(q{, tables => '{item}'}, 't'), 'a compare of one table does not verify');
ok(!verifies(q{, exclude => '{tag}'}, 't'), '... nor one that leaves out a streamed table');
ok(!verifies(q{, mode => 'count'}, 't'), '... nor one that only counts');
$target->query('INSERT INTO tag VALUES (1)');
ok(!verifies('', 'f'), '... nor one that finds a difference');
is($watcher->query(value_is(seconds_since_verified => 'IS NULL')), 't', 'so the time is unknown');
$host->query('SELECT tandem.repair(max(job_id)) FROM tandem.comparisons');
ok(verifies(q{, exclude => '{aside}'}, 't'), "a compare with the stream's patterns verifies");
ok(verifies(q{, tables => '{item, tag}'}, 't'), '... and so does one that names all its tables');
$time = now();
ok(verifies('', 't'), '... or one of everything');
is(state_since(), $since, 'being held for those has not begun a new state');

is( $watcher->query(
		join ';', map { "SELECT count(*) FROM tandem.$_" } qw(comparisons last_comparisons repairs)
	),
	"0\n0\n0",
	"pg_monitor does not see another role's compares and repairs");
$host->query(q{SELECT tandem.purge('0')});
is( $watcher->query(
		value_is(
			seconds_since_verified => "BETWEEN 0 AND extract(epoch FROM clock_timestamp() - $time)")
	),
	't',
	'the time of the last one outlasts a purge');

# Changes that have not reached the worker are lag too.
my $walsender = $source->query('SELECT active_pid FROM pg_replication_slots');

kill 'STOP', $walsender;
$source->query('INSERT INTO item VALUES (2)');
health_becomes('1 1 + + +', 'a destination lags while its walsender sends nothing');
kill 'CONT', $walsender;
health_becomes('1 1 0 + +', '... and no longer');

$time = now();
$host->query(q{SELECT tandem.pause_stream('s')});
began_after($time, 'paused', 'a pause begins a state');
$since = state_since();
$source->query(q{SELECT pg_logical_emit_message(true, 'test', repeat('x', 100000))});
health_becomes('1 0 + + +', 'a paused destination lags');
ok($watcher->wait_for(value_is($_ => '> 100000')), "... and its $_ grows")
  for qw(lag_bytes retained_bytes);

$away->stop('immediate');
health_becomes('0 0 ? ? ?', 'without the source, neither is known');
is(state_since(), $since, '... and it is still the same pause');
$time = now();
$host->query(q{SELECT tandem.resume_stream('s')});
began_after($time, 'retrying', 'it retries since it was resumed');
$time = now();
$away->start;
health_becomes('1 1 0 + +', 'the source is back');
began_after($time, 'streaming', '... which begins a state');

$time = now();
ok($host->wait_for("SELECT reported_at > $time FROM tandem.stream"), 'an idle worker reports');

# Our lock on the destination's row keeps a successor from claiming the stream.
my $session = $host->session;

$session->query('BEGIN; SELECT FROM tandem.destination FOR NO KEY UPDATE');
$host->query('SELECT pg_terminate_backend(pid) FROM tandem.streams');
health_becomes('0 0 ? ? ?', 'a stream whose worker has died is down');
began_after($time, 'retrying', '... since its last report');
$time = now();
$session->query('COMMIT');
health_becomes('1 1 0 + +', 'a successor takes over');
began_after($time, 'streaming', '... and begins a state');

# A worker that hangs.  With our lock on the stream's row, it cannot be stopped while it has that.
my $worker = $host->query('SELECT pid FROM tandem.streams');

$session->query('BEGIN; SELECT FROM tandem.stream FOR NO KEY UPDATE');
kill 'STOP', $worker;
$session->query(
	q{UPDATE tandem.stream SET started_at = now() - interval '1 h',
	    reported_at = now() - interval '16 s'; COMMIT});
$session->finish;
is($watcher->query($HEALTH), '? ? ? ? ?', 'nothing is known once the worker has stopped reporting');
is($watcher->query('SELECT lag IS NULL FROM tandem.destinations'), 't', '... in either view');
is($watcher->query(value_is(seconds_since_report => '>= 16')), 't', '... but for how long');
kill 'CONT', $worker;
health_becomes('1 1 0 + +', 'until it goes on');

my $standby = new_standby($home, 'standby');

wait_for_replay($host, $standby);
is(on_cluster($watcher, $standby)->query($HEALTH), '? ? ? ? ?', 'a standby does not know either');
like(
	on_cluster($host, $standby)->query('SELECT error FROM tandem.destinations'),
	qr/is a standby/,
	'... and says why');
$standby->stop;

$home->restart;
is($watcher->query($HEALTH), '0 0 ? ? ?', 'a stream that a restart has not brought back is down');
began_after('pg_postmaster_start_time()', 'stopped', '... since the restart');
$time = now();
$host->query(q{SELECT tandem.resume_stream('s')});
wait_for_state($host, $target, 'streaming');
health_becomes('1 1 0 + +', 'it is resumed');
began_after($time, 'streaming', '... and streams since then');

# Another role has a stream of the same name to the same node, which fails on a secret.
my $other = $host->with(user => 'other');

$other->query(qq{CREATE USER MAPPING FOR other SERVER $_ OPTIONS (user 'postgres')})
  for qw(shop mirror);
ok(!verifies('', 't', $other), "another role's compare does not verify a destination");
$target->query('ALTER TABLE aside ADD CHECK (id <> 987654321)');
$other->query(
	q{SELECT tandem.create_stream('s', '{aside}', 'shop');
	  SELECT tandem.add_destination('s', 'mirror', copy => false)});
$source->query('INSERT INTO aside VALUES (987654321)');
$host->query(q{SELECT tandem.compare('mirror', '{item}', 'shop', workers => 1)});
$host->wait_for(q{SELECT count(*) FROM tandem.destinations WHERE error ~ '987654321'}, 1);
is( $watcher->query(
		q{SELECT count(*) = count(DISTINCT (metric, owner, stream, target)), count(DISTINCT owner)
		    FROM tandem.metrics}),
	't|2',
	'streams of the same name give no duplicate series');
is( $watcher->query('SELECT owner, state, error FROM tandem.destinations ORDER BY state'),
	"other|stopped|23514\npostgres|streaming|",
	'pg_monitor sees both, and the SQLSTATE');
unlike($watcher->query(join ';', map { "TABLE tandem.$_" } qw(metrics jobs streams destinations)),
	qr/987654321|dbname/, '... but not the row');

my @readable = split /\n/, $watcher->query(<<'SQL');
SELECT relname FROM pg_class WHERE relnamespace = 'tandem'::regnamespace
   AND relkind IN ('r', 'v') AND has_table_privilege(oid, 'SELECT') ORDER BY 1
SQL

is( join(' ', grep { $watcher->attempt("SELECT 1 FROM tandem.$_")->{out} ne '' } @readable),
	'destinations jobs metrics streams',
	'it finds rows in no other view');

done_testing();
