# Test if_exists => 'replace' where the job is not a plain one: resumed, masked, of an ordinary
# role, from a standby, or the load of a destination.

use strict;
use warnings;

use TandemTest;
use TandemTest::Backups qw(new_standby wait_for_replay on_cluster);
use TandemTest::Jobs    qw(new_target copy_to start_copy job_state
  block_tasks wait_until_blocked unblock wait_for_no_processes);
use Test::More;

my $cluster = new_cluster('main', wal_level => 'logical', max_wal_senders => 10);
my $source = new_database($cluster, 'source');
my $host = new_database($cluster, 'host');
my $replace = q{source => 'source', if_exists => 'replace'};
my $columns = 0;

$host->query('CREATE EXTENSION pg_tandem; CREATE ROLE plain LOGIN');
$host->add_node(source => $source);
$source->query(<<'SQL');
CREATE TABLE people (id int PRIMARY KEY, email text, card text NOT NULL);
CREATE TABLE orders (id int PRIMARY KEY, person int REFERENCES people);
INSERT INTO people SELECT n, n || '@example.com', n FROM generate_series(1, 20) n;
INSERT INTO orders SELECT n, n FROM generate_series(1, 20) n;
CREATE FUNCTION spoil() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.person = 1; RETURN NEW; END';
CREATE TRIGGER spoil BEFORE INSERT ON orders FOR EACH ROW EXECUTE FUNCTION spoil();
SQL

sub migrate
{
	$columns++;
	return $source->query("ALTER TABLE orders ADD c$columns int NOT NULL DEFAULT $columns");
}

my $target = new_target($host, $cluster, 'target');
copy_to($host, $target, $replace);

# Cancelled before the definitions are replaced, and killed after that
migrate();
my $blocker = block_tasks($host, q{NEW.phase = 'truncate'});
my $job = start_copy($host, $target, $replace);
wait_until_blocked($host);
$host->query("SELECT tandem.cancel($job)");
unblock($blocker);
is($target->query('SELECT count(*), max(orders::text) FROM orders'),
	'20|(9,9)', 'a job that is cancelled early leaves the old rows and definitions');
$host->query("SELECT tandem.resume($job)");
same_data($source, $target, definitions => 1, name => '... and can be resumed');

migrate();
$source->query('ALTER TABLE orders ADD CONSTRAINT late CHECK (id > 10) NOT VALID');
$blocker = block_tasks($host, q{NEW.phase = 'rows'});
$job = start_copy($host, $target, $replace);
wait_until_blocked($host);
$host->query(
	q{SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE backend_type LIKE 'pg\_tandem%'}
);
unblock($blocker);
wait_for_no_processes($host);
is($target->query('SELECT count(c2) FROM orders'), 0, 'the rows go with the old definitions');
$source->query('ALTER TABLE orders ALTER c2 TYPE numeric');
$host->fails("SELECT tandem.resume($job)", '42804', qr/c2/, 'a later change of type is noticed');
$target->query('ALTER TABLE orders ALTER c2 TYPE numeric');
$host->query("SELECT tandem.resume($job)");
same_data($source, $target, definitions => 1, name => 'a killed job can be resumed');

# A reader of the target
migrate();
my $reader = $target->session;
$reader->query('BEGIN; SELECT FROM orders');
my $call = $host->background("SELECT state FROM tandem.copy('target', $replace)");
$target->wait_for(q{SELECT count(*) > 0 FROM pg_locks WHERE NOT granted});
$reader->query('SELECT FROM people; COMMIT');
ok($reader->finish->{ok}, 'a transaction on the target does not fail because of the checks');
is($call->finish->{out}, 'done', '... and the copy waits for it');

# A role that owns the tables, and may not set session_replication_role
my $owned = new_database($cluster, 'owned', 'OWNER plain');
$owned->query('GRANT CREATE ON SCHEMA public TO plain');
$host->add_node(owned => $owned->with(user => 'plain'));
copy_to($host, $owned, $replace, 'owners => false');
migrate();
copy_to($host, $owned, $replace, 'owners => false');
same_data($source, $owned, name => 'an ordinary role loads tables that have keys and triggers');
is( $host->query(
		q{SELECT * FROM tandem.compare_schema('owned', source => 'source', owners => false)}),
	'',
	'... which they have again afterwards');
migrate();
$owned->query('ALTER TABLE orders OWNER TO CURRENT_USER; GRANT ALL ON orders TO plain');
$host->fails(
	"SELECT tandem.copy('owned', $replace, owners => false)",
	'42501',
	qr/cannot replace column public\.orders\.c5.*must be owner/,
	'a table of another role is refused');
is($owned->query('SELECT count(*) FROM orders'), 20, '... and keeps its rows');

# A standby
my $standby = new_standby($cluster, 'standby');
wait_for_replay($source, $standby);
$host->add_node(standby => on_cluster($source, $standby));
copy_to($host, $target, q{source => 'standby', if_exists => 'replace'});
same_data($source, $target, definitions => 1, name => 'the source can be a standby');
$standby->stop;

# A stream
migrate();
$host->query(q{SELECT tandem.create_stream('s', source => 'source')});
$host->query(q{SELECT tandem.add_destination('s', 'target', if_exists => 'replace')});
$source->query('INSERT INTO orders VALUES (99, 1)');
$host->query(q{SELECT tandem.catch_up('s')});
same_data($source, $target, rows_only => 1, name => 'a destination is replaced, and then follows');
$host->fails(
	"SELECT tandem.copy('target', $replace)",
	'55006',
	qr/is fed by/,
	'a copy does not replace its tables');
$host->query(q{SELECT tandem.drop_stream('s')});

# Routers and masks
$source->query('CREATE EXTENSION pg_tandem');
my $staging = new_database($cluster, 'staging');
$source->add_node(staging => $staging);
$source->query(<<'SQL');
SELECT tandem.alter_node('staging', node_group => 'staging');
SELECT tandem.map_table('staging', 'people', expressions => $${"email": "'hidden'"}$$,
                        exclude_columns => '{card}');
SELECT tandem.route_by_filter('staging', '{people}', 'id <= 10');
SQL
copy_to($source, $staging);
$source->query(<<'SQL');
ALTER TABLE people ADD secret text NOT NULL DEFAULT 'secret', ALTER email TYPE varchar(40);
ALTER TABLE orders DROP c1;
CREATE VIEW secrets AS SELECT secret FROM people;
SQL
copy_to($source, $staging, q{if_exists => 'replace'});
is($staging->query('SELECT count(*), max(email), max(card), max(secret) FROM people'),
	'10|hidden||', 'a masked target gets no more than before, and a new column is withheld');
is($source->query(q{SELECT * FROM tandem.compare_schema('staging')}),
	'', '... under the new definitions');
$source->query('ALTER TABLE people ADD UNIQUE (email)');
$source->fails(
	q{SELECT tandem.copy('staging', if_exists => 'replace')},
	'23000',
	qr/"email" masked/,
	'a new constraint that a mask would violate is refused');
is($staging->query('SELECT count(*) FROM people'), 10, '... before the rows are gone');

done_testing();
