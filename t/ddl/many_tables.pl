# Test that a stream reads only the definitions that it needs, when one of many tables changes.  It
# must read enough for the target to be right, so each change has relatives that it affects.

use strict;
use warnings;

use List::Util              qw(max);
use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target);
use TandemTest::Streams qw(new_host catch_up);

my $TABLES = 100;
my $cluster = new_cluster(
	'main',
	wal_level => 'logical',
	autovacuum => 'off',
	log_min_messages => 'debug1');
my $host = new_host($cluster, 'host');
my $source = new_target($host, $cluster, 'source');
my $target = new_target($host, $cluster, 'target');

$source->query(<<"SQL");
CREATE TABLE event (id int PRIMARY KEY, note text) PARTITION BY LIST (id);
SELECT format('CREATE TABLE event_%1\$s PARTITION OF event FOR VALUES IN (%1\$s);
               CREATE TABLE plain_%1\$s (id serial PRIMARY KEY, n int)', n)
  FROM generate_series(1, $TABLES) n \\gexec
CREATE TABLE remark (id int PRIMARY KEY, event int REFERENCES event);
CREATE TABLE log (id int PRIMARY KEY);
CREATE TABLE old_log (PRIMARY KEY (id)) INHERITS (log);
CREATE TABLE customer (id int PRIMARY KEY, name varchar(10));
CREATE TABLE sale (id int PRIMARY KEY, customer int REFERENCES customer);
CREATE VIEW names AS SELECT name FROM customer;
CREATE VIEW sold AS TABLE sale;
CREATE TABLE address (id int PRIMARY KEY, street text);
CREATE TABLE letter (id int PRIMARY KEY, recipients address[]);
CREATE TABLE secret (id int PRIMARY KEY);
CREATE TABLE told (id int PRIMARY KEY, secret int);
INSERT INTO event VALUES (1, 'one');
INSERT INTO plain_1 (n) VALUES (1);
INSERT INTO plain_2 (n) VALUES (2);
INSERT INTO old_log VALUES (1);
INSERT INTO customer VALUES (1, 'Ann');
INSERT INTO sale VALUES (1, 1);
INSERT INTO letter VALUES (1, ARRAY[(1, 'High Street')::address]);
SQL
$host->query(<<'SQL');
SELECT tandem.create_stream('s', source => 'source', exclude => '{secret}');
SELECT tandem.add_destination('s', 'target');
SQL
catch_up($host);

# Makes a change on the source, and returns how many relations the largest comparison for it had.
sub relations_read
{
	my ($sql) = @_;
	my $offset = -s $cluster->logfile;

	$source->query($sql);
	catch_up($host);

	my @counts = slurp_file($cluster->logfile, $offset) =~ /pg_tandem compares (\w+) relations/g;
	return (grep { $_ eq 'all' } @counts) ? 'all' : max(0, @counts);
}

sub reads
{
	my ($count, $sql) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;    ## no critic (ProhibitPackageVars)
	return is(relations_read($sql), $count, "$count: $sql");
}

# What the target lacks for good must not be taken for new, when only its own table is read.
relations_read('ALTER TABLE told ADD FOREIGN KEY (secret) REFERENCES secret');
reads(2, 'ALTER TABLE told ADD note text');

reads(2, 'ALTER TABLE plain_1 ADD note text DEFAULT 1; INSERT INTO plain_1 VALUES (9)');
reads(2, 'CREATE INDEX ON plain_1 (note)');
reads(4,
		'BEGIN; ALTER TABLE plain_1 RENAME TO x; ALTER TABLE plain_2 RENAME TO plain_1;'
	  . ' ALTER TABLE x RENAME TO plain_2; COMMIT');
reads(1, 'ALTER TABLE plain_3 DROP id, ADD PRIMARY KEY (n)');
reads(0, 'DROP TABLE plain_4');
reads(2, 'CREATE TABLE "New {one}" (id serial PRIMARY KEY)');
reads(3, 'CREATE TABLE event_0 PARTITION OF event FOR VALUES IN (0); INSERT INTO event VALUES (0)');
reads(2, 'ALTER TABLE remark ADD note text');
reads(2, 'ALTER TABLE log ADD level int DEFAULT 3');
reads(2, 'ALTER TABLE address ADD town text');
reads(3, 'ALTER TABLE customer RENAME name TO surname');
reads(4, 'ALTER TABLE customer ALTER id TYPE bigint USING id + 0');

# The target has relatives of its own.
$target->query('CREATE VIEW own AS SELECT n FROM plain_5; ALTER TABLE plain_6 RENAME TO early');
reads(2, 'ALTER TABLE plain_5 ALTER n TYPE bigint');
is( $target->query(
		q{SELECT format_type(atttypid, NULL) FROM pg_attribute
                     WHERE attrelid = 'own'::regclass}),
	'bigint',
	q{the target's own view stays});
reads(2, 'ALTER TABLE plain_6 RENAME TO early');

# This reaches the foreign key of a table that has not changed, once its other end is in the stream.
reads('all', 'ALTER TABLE secret RENAME TO known');

# A pass that reads everything finds the records of the other tables as they were.
my $CHANGES = 'SELECT count(*) FROM tandem.schema_changes';
my $changes = $host->query($CHANGES);

reads('all', 'CREATE SCHEMA more');
is($host->query($CHANGES), $changes + 1, '... and has nothing else to do');
reads(2, 'ALTER TABLE plain_7 RENAME n TO m');

$target->query('DROP VIEW own');
$target->query('DROP SCHEMA IF EXISTS tandem_dropped CASCADE');
same_data($source, $target, definitions => 1);

done_testing();
