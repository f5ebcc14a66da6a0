# Test batches and transactions that are too large for the target, or for the worker's memory
# limit.

use strict;
use warnings;

use TandemTest;
use TandemTest::Streams    qw(catch_up);
use TandemTest::BatchModes qw(new_stream on_each each_is write_backlog wait_for_state);
use Test::More;

my ($source, @targets) = new_stream(
	'CREATE TABLE small (id int); CREATE TABLE large (id int PRIMARY KEY, body text);
	 CREATE TABLE indexed (id int PRIMARY KEY, body text)');

# It takes 100 rows a transaction, and row 2200 waits for an advisory lock.
on_each(\@targets, <<'SQL');
CREATE FUNCTION ration() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  IF set_config('test.rows', (coalesce(nullif(current_setting('test.rows', true), '')::int,
    0) + 1)::text, true)::int > 100 THEN
    RAISE 'too many rows' USING ERRCODE = '54000';
  END IF;
  IF NEW.id = 2200 THEN
    PERFORM pg_advisory_xact_lock(1);
  END IF;
  RETURN NEW;
END $$;
CREATE TRIGGER ration BEFORE INSERT ON small FOR EACH ROW EXECUTE FUNCTION ration();
ALTER TABLE small ENABLE ALWAYS TRIGGER ration;
ALTER TABLE large ADD CHECK (id <> 700);
CREATE INDEX ON indexed (body);
SQL

sub counts
{
	my ($table) = @_;

	return $source->query(
		"SELECT DISTINCT inserts, skipped FROM tandem.stream_tables
		   WHERE table_name = 'public.$table'"
	);
}

my $small = 'SELECT count(*), count(DISTINCT id) FROM small';

write_backlog($source, join ';',
	('INSERT INTO small SELECT generate_series(1, 30) + (SELECT count(*) FROM small)') x 20);
catch_up($source);
each_is(\@targets, $small, '600|600', 'batches are halved until the target takes them');
each_is(\@targets,
	'SELECT bool_and(n % 30 = 0) FROM (SELECT count(*) FROM small GROUP BY xmin::text) t(n)',
	't', '... and are of whole transactions');

$source->query('INSERT INTO small SELECT generate_series(1001, 1250)');
like(
	$_,
	qr/public.small.*54000.*split_transactions/,
	'a larger transaction stops it, with the cure') for wait_for_state($source, 'stopped');
each_is(\@targets, $small, '600|600', '... and none of it is in');

$source->query(<<'SQL');
SELECT tandem.set_batching('s', split_transactions => true),
  tandem.resume_stream('s'), tandem.catch_up('s');
SELECT tandem.set_batching('s', split_transactions => false, max_bytes => '1 MB'),
  tandem.on_error('s', 'skip_change');
SQL
each_is(\@targets, $small, '850|850', 'with split_transactions it arrives');

# More than the least that a capture keeps in memory, so the slot must be read again.
$source->query(
	q{INSERT INTO large SELECT n, repeat(md5(n::text), 300) FROM generate_series(1, 701) n;
	  INSERT INTO large VALUES (0)}
);
catch_up($source);
my $large = q{SELECT count(*), md5(string_agg(body, '' ORDER BY id)) FROM large WHERE id <> 700};
each_is(
	\@targets, $large,
	$source->query($large),
	'a transaction above max_bytes that fails late is replayed from the slot');
is(counts('large'), '701|1', '... and counts once');
is($source->query(q{SELECT new_row -> 'id', count(*) FROM tandem.exceptions GROUP BY 1}),
	'700|2', '... as does its exception');

# The rule that skips anything is still in force, and must not take the place of splitting.
$source->query(q{SELECT tandem.set_batching('s', split_transactions => true)});
my @lockers = map { $_->session } @targets;
$_->query('SELECT pg_advisory_lock(1)') for @lockers;
$source->query(
		'BEGIN; INSERT INTO large VALUES (-1); UPDATE large SET id = -700 WHERE id = 700; '
	  . 'UPDATE large SET id = 700 WHERE id = -700;'
	  . 'INSERT INTO small SELECT generate_series(2001, 2300); COMMIT');
$_->wait_for('SELECT count(*) > 0 FROM small WHERE id > 2000') for @targets;
$source->wait_for(
	q{SELECT count(DISTINCT database) = 2 FROM pg_locks
	    WHERE locktype = 'advisory' AND objid = 1 AND NOT granted}
);

my $pid = $source->query('SELECT pid FROM tandem.streams');
$source->query("SELECT pg_terminate_backend($pid)");
$source->wait_for("SELECT count(*) = 0 FROM pg_stat_activity WHERE pid = $pid");
$_->finish for @lockers;
$source->query(q{SELECT tandem.resume_stream('s')});
catch_up($source);
each_is(\@targets, $small, '1150|1150',
	'a worker killed between two pieces neither loses nor repeats a row');
is(counts('small'), '1150|0', '... nor a count');
is(counts('large'), '702|3', '... nor a skip of an earlier piece');
is($source->query('SELECT count(*) FROM tandem.exceptions'), 6, '... which is still kept');

# No halving helps a row that is too large for an index.
write_backlog($source, <<'SQL');
BEGIN;
INSERT INTO large SELECT generate_series(1001, 1100);
INSERT INTO indexed SELECT 1, string_agg(md5(n::text), '') FROM generate_series(1, 1000) n;
INSERT INTO indexed VALUES (2, 'short');
COMMIT
SQL
catch_up($source);
each_is(\@targets, 'SELECT id FROM indexed',
	'2', 'a single change that is too large goes by the rules');
is(counts('indexed'), '1|1', '... and is counted');

done_testing();
