# Test ALTER TABLE ... SET UNLOGGED on a streamed table of a source that has the extension.  It must
# do what it would without the stream, and no change may be lost once the table is logged again.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Routes  qw(routing_cluster new_store stream_to has_rows);
use TandemTest::Streams qw(new_host catch_up is_in_sync);

my $cluster = routing_cluster();
my $source = new_host($cluster, 'shop', <<'SQL');
CREATE ROLE clerk;
CREATE ROLE stranger;
CREATE TABLE bulk (id int PRIMARY KEY, n int);
CREATE TABLE "Clerk's" (LIKE bulk INCLUDING ALL);
ALTER TABLE "Clerk's" OWNER TO clerk;
CREATE TABLE parent (LIKE bulk INCLUDING ALL);
CREATE TABLE child (PRIMARY KEY (id)) INHERITS (parent);
CREATE TABLE parted (LIKE bulk INCLUDING ALL) PARTITION BY RANGE (id);
CREATE TABLE part PARTITION OF parted DEFAULT;
CREATE TABLE referred (LIKE bulk INCLUDING ALL);
CREATE TABLE referring (id int PRIMARY KEY REFERENCES referred);
CREATE TABLE theirs (LIKE bulk INCLUDING ALL);
CREATE PUBLICATION theirs FOR TABLE theirs;
CREATE VIEW a_view AS TABLE bulk;
SQL
my @tables = ('bulk', q{"Clerk's"}, 'parent', 'child', 'part');

$source->query(join '', map { "INSERT INTO $_ VALUES (1, 0), (2, 0);" } @tables);

# Statements that must change nothing, and must say the same as they do without a stream.
my @harmless = (
	'SET ROLE stranger; ALTER TABLE bulk SET UNLOGGED',
	'BEGIN READ ONLY; ALTER TABLE bulk SET UNLOGGED',
	'ALTER TABLE absent SET UNLOGGED',
	'ALTER TABLE IF EXISTS absent SET UNLOGGED',
	'ALTER TABLE IF EXISTS nowhere.absent SET UNLOGGED',
	'ALTER TABLE pg_class SET UNLOGGED',
	'ALTER TABLE a_view SET UNLOGGED',
	'ALTER TABLE parted SET UNLOGGED',
	'ALTER TABLE referred SET UNLOGGED',
	'ALTER TABLE theirs SET UNLOGGED',
	'ALTER TABLE bulk SET LOGGED',
	'ALTER TABLE bulk SET UNLOGGED, SET LOGGED',
	'ALTER TABLE bulk SET UNLOGGED, ADD CHECK (n > 0)',
	q{DO $$ BEGIN ALTER TABLE bulk SET UNLOGGED, DROP absent; EXCEPTION WHEN OTHERS THEN END $$;
	  CREATE TABLE pg_temp.t (); ALTER TABLE IF EXISTS absent SET UNLOGGED});
my %said = map { $_ => $source->attempt($_)->{err} } @harmless;
my $target = new_store($source, 'mirror', 'mirror', 'mirrors');

stream_to($source, 'tables => NULL', $target);

my $ENTRIES = 'SELECT array_agg(oid ORDER BY oid) FROM pg_publication_rel';
my $entries = $source->query($ENTRIES);

is($source->attempt($_)->{err}, $said{$_}, 'as without a stream: ' . s/\s+/ /gr) for @harmless;
$source->query('BEGIN; ALTER TABLE bulk SET UNLOGGED; ROLLBACK');
is($source->query($ENTRIES), $entries, 'those, and a rollback, leave the publication alone');

sub leaves_stream
{
	my ($ddl, $table) = @_;
	my $result = $source->attempt($ddl);

	return like($result->{ok} ? $result->{err} : "failed: $result->{err}",
		qr/\Apsql.*WARNING.*table public\.\Q$table\E is no longer streamed: it is unlogged/s, $ddl);
}

$source->query(q{SELECT tandem.create_stream('second', '{bulk}')});
leaves_stream('ALTER TABLE bulk ALTER n SET STATISTICS 5, SET UNLOGGED', 'bulk');
$source->query(q{SELECT tandem.drop_stream('second')});
leaves_stream(
	q{SET session_replication_role = replica; SET ROLE clerk; ALTER TABLE "Clerk's" SET UNLOGGED},
	q{"Clerk's"});
leaves_stream('ALTER TABLE parent SET UNLOGGED', 'parent');
leaves_stream('DO $$ BEGIN ALTER TABLE IF EXISTS ONLY public.part SET UNLOGGED; END $$', 'part');
is($source->attempt('ALTER TABLE bulk SET UNLOGGED')->{err}, '', 'a second time, nothing is said');

my $WRITES = 'INSERT INTO %1$s SELECT max(id) + 1, 0 FROM %1$s; UPDATE %1$s SET n = n + 1;'
  . 'DELETE FROM ONLY %1$s WHERE id = (SELECT min(id) FROM ONLY %1$s);';

$source->query(join '', map { sprintf $WRITES, $_ } @tables);
catch_up($source);
has_rows($source, $target, { child => 'TABLE child' }, 'a child goes on without its parent');

$source->query(join '', map { "ALTER TABLE $_ SET LOGGED;" . sprintf $WRITES, $_ } @tables);
is_in_sync($source, $source, $target, 'logged again, the tables get what they have missed');

$source->query('BEGIN; ALTER TABLE bulk SET UNLOGGED;'
	  . sprintf($WRITES, 'bulk')
	  . 'ALTER TABLE bulk SET LOGGED; COMMIT');
is_in_sync($source, $source, $target, '... also if the worker never saw them unlogged');
$source->query(q{SELECT tandem.drop_stream('s')});

# The lookup table is in the stream's second publication.
$source = new_host($cluster, 'office', <<'SQL');
CREATE TABLE sale (region int PRIMARY KEY);
CREATE TABLE served (region int, store text, PRIMARY KEY (region, store));
INSERT INTO sale VALUES (1), (2);
INSERT INTO served VALUES (1, 'north');
SQL
$target = new_store($source, 'north', 'north');
$source->query(
	q{SELECT tandem.route_by_lookup('stores', '{sale}', 'region', 'served', 'region', 'store')});
stream_to($source, q{'{sale}'}, $target);

leaves_stream('ALTER TABLE served SET UNLOGGED', 'served');
$source->query('UPDATE served SET region = 2');
$source->fails(
	q{SELECT tandem.catch_up('s')},
	'55000',
	qr/router reads table public\.served, which is unlogged/,
	'catch_up does not vouch for rows that are routed by an unlogged table');
$source->query('ALTER TABLE served SET LOGGED');
catch_up($source);
is($target->query('TABLE sale'), 2, 'rows that an unlogged lookup table has moved are resynced');

done_testing();
