# Test that work that would fill a server's lock table is refused beforehand, with a hint to raise
# max_locks_per_transaction.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs qw(new_target is_untouched);
use Test::More;

# Of its 10 * 30 locks, 225 may be in use.
my $tight = new_cluster(
	'tight',
	max_locks_per_transaction => 10,
	max_connections => 30,
	wal_level => 'logical',
	autovacuum => 'off');
my $roomy = new_cluster('roomy');
my $host = new_database($roomy, 'host');

$host->query('CREATE EXTENSION pg_tandem');

sub for_each
{
	my ($count, $statement) = @_;

	return join '', map { ($statement =~ s/#/$_/gr) . ";\n" } 1 .. $count;
}

sub is_refused
{
	my ($call, $node, $purpose) = @_;
	my $hint = qr/Raise max_locks_per_transaction there from 10 to \d+/;

	return $host->fails(
		"SELECT tandem.$call",
		'54000',
		qr/node "$node" has too few locks to $purpose.*$hint/s,
		"too few locks to $purpose: $call");
}

my $tables = for_each(100, 'CREATE TABLE a# (id int PRIMARY KEY)')
  . for_each(130, 'CREATE TABLE b# (id int PRIMARY KEY)');
my $small = new_target($host, $tight, 'small', $tables);
my $large = new_target($host, $roomy, 'large', $tables);
my $empty = new_target($host, $roomy, 'empty');

is_refused(q{copy('empty', source => 'small')}, 'small', 'read 230 tables');
is_refused(q{copy('empty', '{a1}', source => 'small')},
	'small', 'read the schema of its 230 tables');
ok(is_untouched($empty), 'nothing was written');
like(
	$host->query(q{SELECT level, object, hint FROM tandem.preflight('empty', source => 'small')}),
	qr/^error\|small\|Raise max_locks_per_transaction/,
	'preflight says so');

is_refused(q{compare('large', source => 'small')}, 'small', 'read 230 tables');
is_refused(q{compare('small', source => 'large')}, 'small', 'read 230 tables');
is_refused(q{copy('small', '{a*}', 'large', if_exists => 'truncate')},
	'small', 'truncate 100 tables');

my $some = q{compare('large', '{a*}', 'small', workers => 1, mode => 'count')};
my $busy = $small->session;

is($host->query("SELECT equal FROM tandem.$some"), 't', 'fewer tables fit');
$busy->query('SELECT count(pg_advisory_lock(n)) FROM generate_series(1, 100) n');
is_refused($some, 'small', 'read 100 tables');
$busy->query('SELECT pg_advisory_unlock_all()');

is_refused(q{create_stream('all', source => 'small')},
	'small', 'publish the tables of stream "all"');
is( $small->query(
		'SELECT (SELECT count(*) FROM pg_publication), count(*) FROM pg_replication_slots'),
	'0|0',
	'it leaves nothing behind');

$host->query(
	q{SELECT tandem.create_stream('some', '{a*}', 'small');
	  SELECT tandem.add_destination('some', 'large', copy => false)}
);
$busy->query('SELECT count(pg_advisory_lock(n)) FROM generate_series(1, 150) n');
is_refused(q{cutover('some', 'large')}, 'small', 'keep writers out of 100 tables');
$busy->query('SELECT pg_advisory_unlock_all()');
$busy->finish;
is_refused(q{alter_stream('some', add_tables => '{a*,b*}')}, 'small', 'add 230 tables to a stream');
is_refused(q{alter_stream('some', drop_tables => '{b*}')}, 'small',
	'drop 130 tables from a stream');
is($host->query('SELECT tables, exclude FROM tandem.streams'),
	'{a*}|', 'the stream keeps its tables');
$host->query(q{SELECT tandem.drop_stream('some')});

new_target($host, $tight, 'bare');
new_target($host, $roomy, 'parted',
	'CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id);'
	  . for_each(120, 'CREATE TABLE p# PARTITION OF p FOR VALUES IN (#)'));
is_refused(q{copy('bare', source => 'parted')}, 'bare', 'create the partitioned tables');

$small->query(for_each(14, 'ALTER TABLE b# ADD FOREIGN KEY (id) REFERENCES a1'));
$large->query('INSERT INTO a1 VALUES (1);' . for_each(14, 'INSERT INTO b# VALUES (1)'));
my $job = $host->query(
	q{SELECT job_id FROM tandem.compare('small', '{a1,b?,b1[0-4]}', 'large', rechecks => 0)});
is_refused("repair($job)", 'small', 'repair 15 tables that foreign keys tie together');

my ($enough) =
  $host->attempt(q{SELECT tandem.copy('empty', source => 'small')})->{err} =~ /from 10 to (\d+)/;
$tight->append_conf('postgresql.conf', "max_locks_per_transaction = $enough");
$tight->restart;
is($host->query(q{SELECT state FROM tandem.copy('empty', source => 'small', workers => 2)}),
	'done', 'the hinted setting is enough');
same_data($small, $empty);

# Sequences would double the locks of a source whose tables each have one.
my $serial = 'CREATE TABLE t (id serial)';
my $numbered = new_target($host, $roomy, 'numbered', $serial);
my $waiting = new_target($host, $roomy, 'waiting', $serial);
my $holder = $waiting->session;

$holder->query('BEGIN; ALTER SEQUENCE t_id_seq CACHE 1');
$job =
  $host->query(q{SELECT job_id FROM tandem.copy('waiting', source => 'numbered', wait => false)});
$waiting->wait_for(
	q{SELECT count(*) > 0 FROM pg_locks WHERE NOT granted AND relation = 't_id_seq'::regclass});
is( $numbered->query(
		q{SELECT string_agg(DISTINCT relation::regclass::text, ' ')
		    FROM pg_locks JOIN pg_database d ON d.oid = database
		   WHERE datname = current_database()
		     AND relation IN ('t'::regclass, 't_id_seq'::regclass)}),
	't',
	'a sequence that has been read is not kept locked');
$holder->finish;
is($host->query("SELECT state FROM tandem.wait($job)"), 'done', 'and the copy ends');

done_testing();
