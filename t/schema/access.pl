# Test comparing definitions as an ordinary role, on standbys, beside locks and DDL, and with many
# objects.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Backups qw(new_standby wait_for_replay on_cluster);
use TandemTest::Definitions
  qw(schema_call schema_rows no_difference repair_schema dump_and_restore);
use TandemTest::Jobs  qw(new_target);
use TandemTest::Roles qw(create_roles admit as_role set_hba);

my $cluster = new_cluster(
	'main',
	autovacuum => 'off',
	max_connections => 20,
	log_line_prefix => '%d|');
my $host = new_database($cluster, 'host');

$host->query('CREATE EXTENSION pg_tandem');
create_roles($host, 'mover');
admit($host, 'mover');
set_hba($cluster, 'local all mover scram-sha-256', 'local replication all trust');

my $source = new_target($host, $cluster, 'source', <<'SQL');
CREATE SCHEMA app AUTHORIZATION mover;
CREATE SCHEMA hidden;
CREATE TABLE hidden.key (id serial PRIMARY KEY, v varchar(5) CHECK (v IN ('a', 'b')));
CREATE TABLE hidden.log (n int CHECK (n > 0));
CREATE SEQUENCE closed;
SET ROLE mover;
CREATE TABLE app.item (id serial PRIMARY KEY, v varchar(5) CHECK (v IN ('a', 'b')), n int);
CREATE INDEX ON app.item (n);
CREATE VIEW app.items AS SELECT 'a' AS a UNION SELECT v FROM app.item;
CREATE TABLE app.other (n int CHECK (n > 0));
INSERT INTO app.item (v) VALUES ('a');
SQL
my $target = new_target($host, $cluster, 'target');
my $from = q{source => 'source'};

dump_and_restore($source, $target);

# An ordinary role
my $mover = as_role('mover', $host);
$mover->add_node(my_source => as_role('mover', $source));
$mover->add_node(my_target => as_role('mover', $target));

my $mine = q{'my_target', source => 'my_source'};
my $rows = q{SELECT concat_ws(' ', kind, object) FROM tandem.compare_schema};

is( $mover->query("$rows($mine)"),
	"unreadable hidden.key_id_seq\nunreadable public.closed",
	'sequences that the role may not read are reported');
is($mover->query("$rows($mine, tables => '{app.*}')"), '', '... if they are in the scope');

$target->query(
	'ALTER TABLE hidden.key DROP CONSTRAINT key_v_check, ADD CHECK (v IN ($$a$$, $$c$$))');
like(
	$mover->query("$rows($mine)"),
	qr/^changed hidden.key.key_v_check$/m,
	'a difference is found in a schema that it may not use');
repair_schema($host, $target, $from);

$target->query(
	q{DROP VIEW app.items; DROP INDEX app.item_n_idx; ALTER SEQUENCE app.item_id_seq RESTART});
$mover->query("SELECT tandem.repair_schema($mine)");
no_difference($host, $target, 'it repairs its own objects', $from);
$mover->fails(q{SELECT tandem.compare_schema('target', source => 'source')},
	'42501', qr/source|target/, q{it cannot use another role's nodes});

# Bad arguments
for my $function (qw(compare_schema repair_schema))
{
	for my $case (
		[ q{NULL}, '22004', qr/target/ ],
		[ q{'nowhere'}, '42704', qr/nowhere/ ],
		[ q{'target', source => NULL}, '22004', qr/source/ ],
		[ q{'target', owners => NULL}, '22004', qr/owners/ ],
		[ qq{'source', $from}, '22023', qr/same database/ ],
		[ qq{'target', '{}', $from}, '22023', qr/tables/ ],
		[ qq{'target', '{NULL}', $from}, '22004', qr/tables/ ],
		[ qq{'target', '{app.absent}', $from}, '42P01', qr/app.absent/ ])
	{
		my ($arguments, @error) = @$case;

		$host->fails("SELECT tandem.$function($arguments)", @error, "$function($arguments)");
	}
}

# Standbys
my $standby = new_standby($cluster, 'standby');
my $standby_host = on_cluster($host, $standby);

$host->add_node("standby_" . $_->name => on_cluster($_, $standby)) for $source, $target;

my @ways = (
	[ $host, q{'target', source => 'standby_source'} ],
	[ $host, q{'standby_target', source => 'source'} ],
	[ $standby_host, q{'target', source => 'source'} ]);
my $both = q{'standby_target', source => 'standby_source', tables => '{app.*}'};

wait_for_replay($host, $standby);
is($_->[0]->query("$rows($_->[1])"), '', "no difference with a standby: $_->[1]") for @ways;
is($standby_host->query("$rows($both)"), '', '... nor with nothing but standbys');

$target->query('DROP INDEX app.item_n_idx');
wait_for_replay($host, $standby);
is($_->[0]->query("$rows($_->[1])"), 'missing app.item_n_idx', "drift is found: $_->[1]")
  for @ways, [ $standby_host, $both ];
$host->fails(q{SELECT tandem.repair_schema('standby_target', source => 'source')},
	'25006', qr/standby_target/, 'a standby is not repaired');
like(
	$host->query(
		q{SELECT tandem.repair_schema('standby_target', source => 'source', dry_run => true)}),
	qr/CREATE INDEX item_n_idx/,
	'... but its script can be written');
$standby_host->query(q{SELECT tandem.repair_schema('target', source => 'standby_source')});
no_difference($host, $target, 'a standby can be the source of a repair, and run it', $from);
$standby->stop;

# Locks
my $locker = $source->session;

$locker->query('BEGIN; LOCK app.item');
no_difference($host, $target, 'a locked table outside the scope is not waited for',
	$from, q{tables => '{app.other}'});
is(schema_rows($host, $target, $from) . "\n", <<'ROWS', 'in the scope, what it hides is reported');
unreadable constraint app.item.item_pkey
unreadable constraint app.item.item_v_check
unreadable index app.item_n_idx
unreadable view app.items
ROWS
$locker->query('ROLLBACK; BEGIN; LOCK app.item IN EXCLUSIVE MODE');
no_difference($host, $target, 'a lock that admits readers is no obstacle', $from);
$locker->finish;

# A migration takes locks in both orders, and its objects come and go.  It must never fail.
$target->query('DROP INDEX app.item_n_idx');
$source->query('CREATE TABLE stop ()');

my $migration = $source->background(<<'SQL');
DO $$BEGIN
  WHILE NOT EXISTS (TABLE stop) LOOP
    CREATE TYPE brief_mood AS ENUM ('a');
    CREATE TABLE brief (id serial PRIMARY KEY, m brief_mood DEFAULT 'a', n int CHECK (n > 0));
    CREATE VIEW brief_view AS SELECT m FROM brief, app.other;
    CREATE FUNCTION brief_count(brief_mood) RETURNS bigint RETURN (SELECT count(*) FROM brief);
    COMMIT;
    PERFORM pg_sleep(random() / 20);
    LOCK brief, app.other;
    COMMIT;
    LOCK app.other;
    DROP TABLE brief CASCADE;
    DROP TYPE brief_mood;
    COMMIT;
    PERFORM pg_sleep(random() / 5);
  END LOOP;
END$$
SQL
is( scalar(
		grep { schema_rows($host, $target, $from) =~ /^missing index app.item_n_idx$/m } 1 .. 20),
	20,
	'DDL beside a call neither fails it nor hides a difference');
$source->query('INSERT INTO stop DEFAULT VALUES');
ok($migration->finish->{ok}, '... and is not disturbed');

# Returns how many messages a compare sends to the two nodes, by the server's log.
sub round_trips
{
	my ($tables) = @_;
	my $sql = join '', map { <<"SQL" } 1 .. $tables;
CREATE TABLE t$_ (id serial, n int, CHECK ((id, n) = (1, 2) AND n > 0));
CREATE VIEW v$_ AS SELECT 'a' AS a UNION SELECT NULL FROM t$_;
SQL
	my ($ours, $theirs) = map { new_target($host, $cluster, "${_}_$tables") } qw(ours theirs);

	$ours->query($sql);
	dump_and_restore($ours, $theirs);
	$host->query("ALTER DATABASE ${_}_$tables SET log_statement = 'all'") for qw(ours theirs);

	my $start = -s $cluster->logfile;

	no_difference($host, $theirs, "$tables tables are equal", "source => 'ours_$tables'");
	return scalar(() = slurp_file($cluster->logfile, $start) =~ /^\w+_$tables\|LOG: /mg);
}

my $few = round_trips(3);
cmp_ok($few, '>', 0, 'round trips are counted');
is(round_trips(300), $few, '300 tables take as many as 3');

# There is room for about 1,500 locks, and printing a view locks it.
my $views = new_target($host, $cluster, 'views', <<'SQL');
SET synchronous_commit = off;
DO $$BEGIN
  FOR i IN 1 .. 4000 LOOP
    EXECUTE format('CREATE VIEW v%s AS SELECT 1 AS a', i);
    EXECUTE format('CREATE SEQUENCE s%s', i);
    COMMIT;
  END LOOP;
END$$
SQL
is( $host->query(
			'SELECT count(*) FROM '
		  . schema_call('compare_schema', $views, "source => 'ours_3'")
		  . q{ WHERE kind = 'extra'}),
	7997,
	'thousands of views and sequences do not fill the lock table');

done_testing();
