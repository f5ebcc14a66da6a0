# Test that a table's parents and partition bound count in a compare of rows, and that they make
# no difference where a query on the parent gives the same rows, or the parent is not compared.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use TandemTest;
use TandemTest::Compare qw(compare_call verdict repair);
use TandemTest::Jobs    qw(new_target last_job);
use TandemTest::Streams qw(new_host catch_up);
use Test::More;

my $tables = <<'SQL';
CREATE TYPE mood AS ENUM ('sad', 'so, so', 'it''s fine');
CREATE TABLE sale (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
CREATE TABLE other (LIKE sale INCLUDING ALL) PARTITION BY RANGE (id);
CREATE TABLE low PARTITION OF sale FOR VALUES FROM (0) TO (10);
CREATE TABLE middle PARTITION OF sale FOR VALUES FROM (20) TO (30) PARTITION BY LIST (id);
CREATE TABLE "De'ep" PARTITION OF middle FOR VALUES IN (21, 22);
CREATE TABLE log (id int);
CREATE TABLE tagged (id int);
CREATE TABLE old_log () INHERITS (log, tagged);
CREATE TABLE hashed (m mood) PARTITION BY HASH (m);
CREATE TABLE hashed_0 PARTITION OF hashed FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE hashed_1 PARTITION OF hashed FOR VALUES WITH (MODULUS 2, REMAINDER 1);
INSERT INTO sale VALUES (1, 0), (21, 0);
INSERT INTO old_log VALUES (1);
SQL
my $cluster = new_cluster('main', wal_level => 'logical');
my $source = new_host($cluster, 'source', $tables);
my $target = new_target($source, $cluster, 'target', $tables);
my ($EQUAL, $DIFFERENT) = ('t|0|0|0|0', 'f|0|0|0|0');

# Returns a line for each table of the last job that has an error.
sub errors
{
	return $source->query(
		q{SELECT table_name, error FROM tandem.job_tables WHERE error IS NOT NULL
		    AND job_id = (SELECT max(job_id) FROM tandem.jobs) ORDER BY 1}
	);
}

# Returns the statement that moves table "low" from one parent to another, or to another bound.
sub move_low
{
	my ($from, $to, $limit) = @_;

	return "ALTER TABLE $from DETACH PARTITION low;"
	  . "ALTER TABLE $to ATTACH PARTITION low FOR VALUES FROM (0) TO ($limit)";
}

my $DETACH = 'ALTER TABLE sale DETACH PARTITION low';
my $ATTACH = 'ALTER TABLE sale ATTACH PARTITION low FOR VALUES FROM (0) TO (10)';
my $LINKS = q{SELECT relname, inhparent::regclass::text, pg_get_expr(relpartbound, 0)
  FROM pg_inherits JOIN pg_class ON oid = inhrelid WHERE relkind IN ('r', 'p') ORDER BY 1, 2};

is(verdict($source, $target), $EQUAL, 'the same trees are equal');
for my $case (
	[ 'a detached partition', $DETACH, $ATTACH, qr/^public.low\|.*of public.sale.*but not on/ ],
	[
		'another parent',
		move_low('sale', 'other', 10),
		move_low('other', 'sale', 10),
		qr/^public.low\|(?=.*of public.sale)(?=.*of public.other)/
	],
	[
		'another bound',
		move_low('sale', 'sale', 15),
		move_low('sale', 'sale', 10),
		qr/^public.low\|(?=.*TO \(10\))(?=.*TO \(15\))/
	],
	[
		'a detached subtree',
		'ALTER TABLE sale DETACH PARTITION middle',
		'ALTER TABLE sale ATTACH PARTITION middle FOR VALUES FROM (20) TO (30)',
		qr/^public."De'ep"\|table public.middle is a partition of public.sale/
	],
	[
		'one of two inheritance parents',
		'ALTER TABLE old_log NO INHERIT tagged',
		'ALTER TABLE old_log INHERIT tagged',
		qr/^public.old_log\|.* is a child of public.tagged/
	],
	[
		'an empty partition of a hash tree',
		'ALTER TABLE hashed DETACH PARTITION hashed_1',
		'ALTER TABLE hashed ATTACH PARTITION hashed_1 FOR VALUES WITH (MODULUS 2, REMAINDER 1)',
		qr/^public.hashed(_1)?\|table public.hashed_1 is a partition of public.hashed/
	])
{
	my ($what, $change, $undo, $cause) = @$case;

	for my $node ($target, $source)
	{
		$node->query($change);
		is(verdict($source, $target), $DIFFERENT, "$what on the " . $node->name . ' differs');
		like(errors(), qr/$cause.*repair_schema/, '... with the cause and the cure');
		$source->query(q{SELECT tandem.repair_schema('target')});
		is($target->query($LINKS), $source->query($LINKS), '... which works');
	}
	$_->query($undo) for $source, $target;
}

$target->query(move_low('sale', 'other', 10));
is(verdict($source, $target, "mode => '$_'"), $DIFFERENT, "it differs in mode $_")
  for qw(keys count);
for my $parent (qw(sale other))
{
	is(verdict($source, $target, "tables => '{$parent}'"),
		$DIFFERENT, "... and if only parent $parent is selected");
	like(errors(), qr/^public.low\|table public.low is a partition of/, '... for that cause');
}
is(verdict($source, $target, $_), $EQUAL, "... but not with $_")
  for q{tables => '{low}'}, q{tables => '{middle, log}'}, q{exclude => '{sale, other}'};
is($source->query(q{SELECT level, object FROM tandem.preflight('target', purpose => 'compare')}),
	'error|public.low', 'preflight reports it');

$target->query('UPDATE low SET n = 1');
$source->fails(
	'SELECT ' . compare_call($target, 'fail_on_difference => true'),
	'22000',
	qr/changed: 1.*other parents or bounds: 1.*repair\(\d+\).*repair_schema\('target'\)/s,
	'its rows are compared all the same');
like(
	$source->attempt('SELECT tandem.repair(' . last_job($source) . ')')->{err},
	qr/only rows are repaired.*repair_schema\('target'\)/s,
	'a repair says what it leaves');
is($target->query('SELECT n FROM low'), 0, '... and repairs those rows');
$source->query(q{SELECT tandem.repair_schema('target')});
is($target->query('SELECT count(*) FROM sale'), 2, 'the hint works');
is(verdict($source, $target), $EQUAL, '... and the nodes are equal again');

# A concurrent detach waits for this reader, and stays pending when it is cancelled.
my $reader = $target->session;

$reader->query('BEGIN; SELECT FROM sale');

my $detacher = $target->background("$DETACH CONCURRENTLY");

$target->wait_for('SELECT bool_or(inhdetachpending) FROM pg_inherits');
$detacher->signal('INT');
$_->finish for $detacher, $reader;
is(verdict($source, $target), $DIFFERENT, 'a pending detach differs');
like(errors(), qr/being detached from public.sale on node "target"/, '... and is named');
$source->query($DETACH);
is(verdict($source, $target), $EQUAL, '... but not from a finished one');
$target->query("$DETACH FINALIZE");
$_->query($ATTACH) for $source, $target;

# The same bounds, as they were written and are printed in other ways.
my $spelled = <<'SQL';
CREATE TABLE by_time (at timestamptz) PARTITION BY RANGE (at);
CREATE TABLE by_time_1 PARTITION OF by_time FOR VALUES FROM (MINVALUE) TO ('%s');
CREATE TABLE by_mood (m mood) PARTITION BY LIST (m);
CREATE TABLE by_mood_1 PARTITION OF by_mood FOR VALUES IN (%s);
CREATE TABLE by_number (n %s) PARTITION BY RANGE (n);
CREATE TABLE by_number_1 PARTITION OF by_number FOR VALUES FROM (-1) TO (5);
CREATE TABLE by_word (w text) PARTITION BY LIST (w);
CREATE TABLE by_word_1 PARTITION OF by_word FOR VALUES IN (%s);
SQL
$source->query(
	sprintf $spelled,
	'2025-01-01 00:00+00',
	q{NULL, 'so, so', 'it''s fine'},
	'int', 'NULL');
$target->query(
	sprintf $spelled,
	'2025-01-01 09:00+09',
	q{'it''s fine', NULL, 'so, so'},
	'bigint', q{'NULL'});
$target->query(
	q{ALTER DATABASE target SET TimeZone = 'Asia/Tokyo';
	  ALTER DATABASE target SET DateStyle = 'German'}
);
verdict($source, $target);
like(
	errors(),
	qr/\Apublic.by_word_1\|[^\n]*\z/,
	'time zones, integer types and the order of a list do not matter, but a null does');
SKIP:
{
	skip('PEER_CONFIG names no other version', 1) if !$ENV{TANDEM_PEER};

	my $other_version = new_cluster('peer', initdb => [], install_path => $ENV{TANDEM_PEER});
	my $peer = new_target($source, $other_version, 'peer', $tables);

	$peer->query(sprintf $spelled, '2025-01-01 UTC', q{'it''s fine', NULL, 'so, so'}, 'int',
		'NULL');
	is(verdict($source, $peer), $EQUAL, 'nor does the version');
}
$_->query('DROP TABLE by_time, by_mood, by_number, by_word') for $source, $target;

# Returns how many queries the target gets for the checks of a compare, which read no rows.
sub count_queries
{
	my $from = -s $cluster->logfile;

	$source->query(q{SELECT tandem.preflight('target', purpose => 'compare')});
	return scalar(() = slurp_file($cluster->logfile, $from) =~ / pg_tandem[^\n]* LOG:  duration/g);
}

$target->query('ALTER DATABASE target SET log_duration = on');

my $queries = count_queries();

cmp_ok($queries, '>', 0, 'the queries can be counted');
$_->query(<<'SQL') for $source, $target;
SELECT format('CREATE TABLE other_%s PARTITION OF other FOR VALUES FROM (%1$s) TO (%s)', n, n + 1)
  FROM generate_series(100, 130) n \gexec
SQL
is(count_queries(), $queries, '... and more partitions take no more of them');
$_->query('DROP TABLE other') for $source, $target;

my $lone = new_target($source, $cluster, 'lone',
	'CREATE TABLE low (id int PRIMARY KEY, n int); INSERT INTO low VALUES (1, 0)');
my $REST = 'log, tagged, hashed';

is(verdict($source, $lone, q{tables => '{low}'}), $EQUAL, 'a partition needs no parent by itself');
is(verdict($source, $lone, "exclude => '{middle, $REST}'"),
	$EQUAL, '... nor if its siblings are excluded');
verdict($source, $lone, q{tables => '{sale}'});
like(errors(), qr/^public.low\|.*partition of public.sale/m, '... but does if that is selected');

$lone->query('ALTER TABLE low RENAME TO renamed');
$source->query(
	q{SELECT tandem.alter_node('lone', node_group => 'lone');
	  SELECT tandem.map_table('lone', 'low', target_table => 'renamed')}
);
verdict($source, $lone, q{tables => '{sale}'});
unlike(errors(), qr/low/, 'a partition that is mapped to another name needs none');

# The group is sent a child, and then the source gives that a parent which is withheld.
my $store = new_host(
	$cluster, 'store', q{
	CREATE TABLE item (id int PRIMARY KEY);
	SELECT tandem.route_by_filter('few', '{item}', 'id < 5')}
);
my $branch = new_target($store, $cluster, 'branch');

$store->query(
	q{SELECT tandem.alter_node('branch', node_group => 'few'); SELECT tandem.copy('branch');
	  CREATE TABLE thing (id int); ALTER TABLE item INHERIT thing}
);
is($store->query('SELECT table_name FROM tandem.withheld'), 'public.thing', 'a parent is withheld');
verdict($store, $branch);
is($store->query('SELECT table_name FROM tandem.job_tables WHERE error IS NOT NULL'),
	'public.thing', '... and is named itself, but makes no difference to its child');

# A stream's destination.
my $live = new_target($source, $cluster, 'live');

$source->query(
	q{SELECT tandem.alter_node('live', node_group => 'everything');
	  SELECT tandem.create_stream('s', tables => '{sale}');
	  SELECT tandem.add_destination('s', 'live')}
);
catch_up($source);
$live->query("$DETACH; UPDATE low SET n = 1");
is(verdict($source, $live, q{tables => '{sale}'}), 'f|0|0|1|0', 'a destination differs too');
like(errors(), qr/^public.low\|.*repair_schema/, '... for the same cause');
$source->query(q{SELECT tandem.resync('s', 'live')});
catch_up($source);
is($live->query('SELECT n FROM low'), 0, 'a resync still repairs its rows');
$source->query(q{SELECT tandem.drop_stream('s')});

done_testing();
