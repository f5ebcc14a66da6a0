# Test that a schema change is followed exactly once if the worker, its server or the target goes
# down at any step of any method.  The steps are stalled on the target, but for one on the host.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs          qw(wait_until_blocked);
use TandemTest::SchemaChanges qw(new_stalling_stream stall_at release is_followed);
use TandemTest::Streams       qw(new_host);

my $home = new_cluster('home', shared_preload_libraries => 'pg_tandem', shared_buffers => '16MB');
my $host = new_host($home, 'host');
my ($source, $target) = new_stalling_stream(
	$host,
	new_cluster('old', wal_level => 'logical'),
	new_cluster('new', shared_buffers => '16MB'), <<'SQL');
CREATE TYPE mood AS ENUM ('calm');
CREATE TABLE item (id serial PRIMARY KEY, a int, b int, mood mood);
CREATE TABLE log (item int);
CREATE TABLE price (id int PRIMARY KEY, n stalling);
CREATE TABLE part (id serial PRIMARY KEY, n int);
INSERT INTO item (a, b) SELECT n, -n FROM generate_series(1, 20) n;
INSERT INTO price SELECT n, n FROM generate_series(1, 20) n;
INSERT INTO part (n) SELECT generate_series(-1, 20);
ALTER TABLE log REPLICA IDENTITY FULL
SQL

# A row of "log" would show if it were applied twice, and so would the swap.
my $WRITE = q{INSERT INTO item (a, b) VALUES (1, 2); INSERT INTO log VALUES (<n>);
  UPDATE item SET a = a + 1 WHERE id < 5; INSERT INTO part (n) VALUES (100 + <n>)};
my $RESHAPE = q{ALTER TABLE item RENAME a TO swap; ALTER TABLE item RENAME b TO a;
  ALTER TABLE item RENAME swap TO b; ALTER TABLE item ADD c<n> int DEFAULT <n>};
my $LABEL =
  "ALTER TYPE mood ADD VALUE 'm<n>'; $RESHAPE; COMMIT; BEGIN; UPDATE item SET mood = 'm<n>'";
my $REWRITE = 'ALTER TABLE price ADD r<n> float8 DEFAULT random()';
my $NEW_TABLE =
  q{DROP TABLE IF EXISTS fresh; CREATE TABLE fresh (id int PRIMARY KEY, n stalling UNIQUE);
  INSERT INTO fresh SELECT n + <n>, n FROM generate_series(-1, 20) n};
my $INDEX = 'CREATE INDEX i<n> ON part (stall_on(n))';

# Only the resync gives the target a -1.
my $CONVERT =
  'ALTER TABLE price ALTER n TYPE stalling USING CASE id WHEN 1 + <n> % 20 THEN -1 ELSE <n> END';

# Each has a name, the DDL, and where that is stalled if not in stall_on().
my @STEPS = (
	[ 'before the in-order transaction', $RESHAPE, start => 'RENAME COLUMN' ],
	[ 'within the in-order transaction', $RESHAPE, end => 'ADD COLUMN' ],
	[ 'while the in-order transaction commits', $RESHAPE, commit => 'ADD COLUMN' ],
	[ 'after the in-order transaction', $RESHAPE, 'host' ],
	[ 'between a new label and the rest', $LABEL, start => 'ADD COLUMN' ],
	[ 'while the shape for a resync commits', $REWRITE, commit => 'ADD COLUMN' ],
	[ 'during a resync', $CONVERT ],
	[ 'during the load of a new table', $NEW_TABLE ],
	[ 'during an index build', $INDEX ],
	[
		'before an index is renamed', 'CREATE UNIQUE INDEX i<n> ON part (n)',
		start => 'ALTER INDEX'
	],
	[
		'while a key is made of an index',
		'ALTER TABLE part ADD CONSTRAINT k<n> UNIQUE (n, id)',
		commit => 'USING INDEX'
	],
	[ 'during a validation', 'ALTER TABLE part ADD CONSTRAINT k<n> CHECK (stall_on(n) >= -1)' ],
	[ 'during a refresh', 'CREATE MATERIALIZED VIEW v<n> AS SELECT sum(stall_on(n)) FROM part' ]);

sub crash
{
	my ($cluster) = @_;

	$cluster->stop('immediate');
	return $cluster->start;
}

my %CRASHES = (
	worker => sub {
		$host->query(
			q{SELECT pg_terminate_backend(pid, 120000) FROM pg_stat_activity
			   WHERE backend_type LIKE 'pg\_tandem%' AND datname = current_database()});
	},
	host => sub { crash($home) },
	target => sub { crash($target->cluster) });

# The first thing that the worker does after its commit on the target is to note the change here.
sub stall_host
{
	my $holder = $host->session;

	$holder->query(<<'SQL');
CREATE OR REPLACE FUNCTION public.stall() RETURNS trigger LANGUAGE plpgsql
  AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(4711); RETURN NEW; END';
CREATE OR REPLACE TRIGGER stall BEFORE INSERT ON tandem.schema_change
  FOR EACH ROW WHEN (NEW.method = 'in_order') EXECUTE FUNCTION public.stall();
SELECT pg_advisory_lock(4711)
SQL
	return $holder;
}

my $n = 0;

STEP: for my $step (@STEPS)
{
	my ($when, $ddl, @point) = @$step;
	my $on_host = @point == 1;

	for my $victim (qw(worker host target))
	{
		my $holder = $on_host ? stall_host() : stall_at($target, @point);

		$n++;
		$source->query("$WRITE; BEGIN; $ddl; COMMIT; UPDATE item SET b = b + 1" =~ s/<n>/$n/gr);
		wait_until_blocked($on_host ? $host : $target);

		my $before = $target->query('SELECT now()');

		$CRASHES{$victim}->();
		$source->query($WRITE =~ s/<n>/100 + $n/gr);

		# What the old worker has begun on the target goes on only once the new one is there too.
		$target->wait_for(
			"SELECT count(*) > 0 FROM pg_stat_activity
			  WHERE application_name ~ '^pg_tandem' AND backend_start > '$before'"
		) if $victim ne 'target';
		release($holder);
		is_followed($host, $source, $target, "the $victim goes down $when") or last STEP;
		$host->wait_for(q{SELECT * FROM tandem.schema_changes WHERE status <> 'done'}, '');
	}
}

is($host->query('SELECT count(*) FROM tandem.exceptions'), 0, 'no row has been blamed');
is( $host->query(
		q{SELECT DISTINCT object FROM tandem.schema_changes
		   WHERE method = 'resync' AND statement IS NULL}),
	'table public.price',
	'no crash has made a resync necessary');

done_testing();
