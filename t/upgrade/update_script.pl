# Test that the update script gives the same catalog as a fresh install, and that the library
# refuses to work on the catalog or the records of another version.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(new_target last_job);
use TandemTest::Streams qw(new_host wait_for_state is_in_sync);
use TandemTest::Release qw(same_catalog);
use TandemTest::Roles   qw(create_roles admit);

my $cluster = new_cluster('main', wal_level => 'logical');
my $OLD = q{CREATE EXTENSION pg_tandem VERSION '0.1'};
my $UPDATE = 'ALTER EXTENSION pg_tandem UPDATE';

create_roles(new_database($cluster, 'postgres'), qw(mover reader leaver));

# The installer's default privileges must open none of the new objects.
my $DEFAULTS = join '',
  map { "ALTER DEFAULT PRIVILEGES GRANT ALL ON $_ TO reader, mover;" }
  qw(TABLES FUNCTIONS SEQUENCES SCHEMAS);
my ($updated, $fresh) = map { new_database($cluster, $_) } qw(updated fresh);

$updated->query("$DEFAULTS $OLD");
$fresh->query("$DEFAULTS CREATE EXTENSION pg_tandem");
admit($_, 'mover') for $updated, $fresh;
$updated->query($UPDATE);
same_catalog($updated, $fresh, 'an updated extension has the objects and grants of a fresh one');

my $waiting = new_database($cluster, 'waiting');

$waiting->query($OLD);

my @calls = split /\n/, $waiting->query(<<'SQL');
SELECT format('%s(%s)', oid::regproc, (SELECT string_agg(CASE type
  WHEN 'text'::regtype THEN $$'a'$$ WHEN 'text[]'::regtype THEN $$'{a}'$$
         WHEN 'bigint[]'::regtype THEN $$'{1}'$$ ELSE '1' END, ', ')
           FROM unnest((proargtypes::oid[])[0:pronargs - pronargdefaults - 1]) type))
  FROM pg_proc WHERE pronamespace = 'tandem'::regnamespace
    AND obj_description(oid, 'pg_proc') !~ '^internal' ORDER BY 1
SQL

cmp_ok(scalar @calls, '>', 40, 'version 0.1 has its calls');
my $OUTDATED = qr/55000: extension pg_tandem is at version 0\.1, but its library is version 0\.2/;
is_deeply(
	[
		grep { $waiting->attempt("SELECT $_")->{err} !~ /$OUTDATED\nHINT:  Run \Q$UPDATE\E/ }
		  @calls
	],
	[],
	'before the update, each of them names the command');
is( $waiting->query(
		join ';', map { "SELECT count(*) FROM tandem.$_" } qw(nodes jobs streams destinations)),
	"0\n0\n0\n0",
	'the views can be read');
is($waiting->attempt(<<'SQL')->{err}, '', 'the event triggers fail no statement');
CREATE SCHEMA a;
CREATE TABLE a.t (id int PRIMARY KEY, n int) PARTITION BY LIST (id);
CREATE TABLE a.p PARTITION OF a.t DEFAULT;
ALTER TABLE a.t DETACH PARTITION a.p;
ALTER TABLE a.p RENAME TO q;
ALTER TABLE a.q RENAME n TO m; ALTER SCHEMA a RENAME TO b;
CREATE INDEX i ON b.q (m);
ALTER INDEX b.i RENAME TO j;
DROP INDEX CONCURRENTLY b.j; ALTER TABLE b.q DROP CONSTRAINT p_pkey;
DROP OWNED BY leaver; DROP TABLE b.t, b.q CASCADE; DROP EXTENSION pg_tandem
SQL

# What a later version leaves behind.
my $host = new_host($cluster, 'host', 'CREATE TABLE item (id int PRIMARY KEY)');
my $target = new_target($host, $cluster, 'target');

$host->query(
	q{SELECT tandem.create_stream('s');
	  SELECT tandem.add_destination('s', 'target'); SELECT tandem.pause_stream('s')}
);

my $FORMAT =
  $target->query(q{SELECT oid::regclass FROM pg_class WHERE relname ~ '^stream_.*_format$'});
my $NEWER = qr/was written by a newer version of pg_tandem.*format 99/s;

$target->query("UPDATE $FORMAT SET format = 99");
$host->query(q{INSERT INTO item VALUES (1); SELECT tandem.resume_stream('s')});
wait_for_state($host, $target, 'stopped');
like($host->query('SELECT error FROM tandem.destinations'),
	$NEWER, 'a destination whose records are of a newer format stops');
$host->fails(q{SELECT tandem.resync('s', 'target')}, '0A000', $NEWER, '... and is not resynced');
is($target->query("SELECT format, (SELECT count(*) FROM item) FROM $FORMAT"),
	'99|0', '... and nothing is written');
$target->query("UPDATE $FORMAT SET format = 2");
$host->query(q{SELECT tandem.resume_stream('s')});
is_in_sync($host, $host, $target, 'it goes on under a format that is known');

my $job = last_job($host);

is($host->query("SELECT options -> 'format' FROM tandem.job WHERE job_id = $job"),
	'"2"', 'a job records its format');
$host->query(
	qq{UPDATE tandem.job SET state = 'failed', options = options || '{"format": "99"}'
	     WHERE job_id = $job}
);
$host->fails("SELECT tandem.resume($job)", '0A000', $NEWER, 'one of a newer format is not resumed');

$host->query(
	q{SELECT tandem.drop_stream('s');
	  UPDATE pg_extension SET extversion = '0.3' WHERE extname = 'pg_tandem'}
);
$host->fails(
	q{SELECT tandem.copy('target')},
	'55000',
	qr/Install version 0\.3/,
	'a catalog that is newer than the library asks for that library');

done_testing();
