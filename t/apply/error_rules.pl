# Test every action of tandem.on_error(), and which rule wins when several match, in both batch
# modes.

use strict;
use warnings;

use TandemTest;
use TandemTest::Streams    qw(catch_up);
use TandemTest::BatchModes qw(new_stream on_each each_is write_backlog wait_for_state);
use Test::More;

my @tables = qw(stops retries skips drops ranks late);
my ($source, @targets) = new_stream(
	join '',
	(map { "CREATE TABLE $_ (id int PRIMARY KEY, v int);" } @tables),
	'CREATE TABLE tree (id int PRIMARY KEY, v int) PARTITION BY RANGE (id);
	 CREATE TABLE low PARTITION OF tree FOR VALUES FROM (0) TO (10);
	 CREATE TABLE high PARTITION OF tree DEFAULT'
);
on_each(
	\@targets,
	join '',
	map { "ALTER TABLE $_ ADD CONSTRAINT positive CHECK (v > 0);" }
	  qw(stops skips drops ranks tree));

# A sequence counts the refusals, which roll back all else.
on_each(\@targets, <<'SQL');
CREATE SEQUENCE tries;
CREATE TABLE shut AS SELECT;
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  IF NEW.v < 0 AND EXISTS (TABLE public.shut) THEN
    RAISE 'not yet' USING ERRCODE = 'TD001', DETAIL = nextval('public.tries');
  END IF;
  RETURN NEW;
END $$;
CREATE TRIGGER refuse BEFORE INSERT ON retries FOR EACH ROW EXECUTE FUNCTION refuse();
ALTER TABLE retries ENABLE ALWAYS TRIGGER refuse;
SQL

# Writes three transactions, of which the second has a bad row between two good ones.
sub write_bad_row
{
	my ($table, $base) = @_;

	return write_backlog($source, join ';',
		map { "INSERT INTO $table SELECT $base + abs(v), v FROM unnest('{$_}'::int[]) v" } '1',
		'2, -3, 4', '5');
}

sub rule
{
	my ($arguments) = @_;

	return $source->query("SELECT tandem.on_error('s', $arguments)");
}

sub resume
{
	$source->query(q{SELECT tandem.resume_stream('s')});
	return catch_up($source);
}

# Tests which ids the targets have, and that both have the counts inserts|skipped|exceptions.
sub has_rows
{
	my ($table, $ids, $counts, $name) = @_;

	each_is(\@targets, "SELECT string_agg(id::text, ' ' ORDER BY id) FROM $table", $ids, $name);
	return is(
		$source->query(
			'SELECT DISTINCT inserts, skipped, (SELECT count(*) FROM tandem.exceptions e
			   WHERE (e.target, e.table_name) = (t.target, t.table_name))'
			  . " FROM tandem.stream_tables t WHERE table_name = 'public.$table'"),
		$counts,
		'... with its counts');
}

write_bad_row('stops', 0);
like(
	$_,
	qr/^insert of table public.stops, key \(id\)=\(3\).*"positive".*23514.*on_error/,
	'the stop names table, key and cure') for wait_for_state($source, 'stopped');
has_rows('stops', '1', '1|0|0', 'by default it stops before the transaction');
$source->fails(q{SELECT tandem.catch_up('s')},
	'55000', qr/stopped.*public.stops/s, 'catch_up says why');
on_each(\@targets, 'ALTER TABLE stops DROP CONSTRAINT positive');
resume();
has_rows('stops', '1 2 3 4 5', '5|0|0', 'without the cause it goes on');

rule(q{'retry', 'TD001', max_retries => 3, delay => '10 ms'});
write_bad_row('retries', 0);
like($_, qr/not yet.*tried again 3 times/, 'exhausted retries stop')
  for wait_for_state($source, 'stopped');
each_is(\@targets, 'SELECT last_value BETWEEN 4 AND 6 FROM tries',
	't', '... after a try and three more, and at most two to find the change');
has_rows('retries', '1', '1|0|0', '... and nothing of the transaction is in');
rule(q{'retry', 'td', max_retries => 100000, delay => '50 ms', tables => '{retries}'});
$source->query(q{SELECT tandem.resume_stream('s')});
$_->wait_for('SELECT last_value > 14 FROM tries') for @targets;
like($_, qr/public.retries.*not yet/, 'a retrying destination says why')
  for wait_for_state($source, 'retrying');
on_each(\@targets, 'DELETE FROM shut');
catch_up($source);
has_rows('retries', '1 2 3 4 5', '5|0|0', 'a retry gets through');
is(join('', wait_for_state($source, 'streaming')), '', '... and clears the error');

rule(q{'skip_change', tables => '{skips}'});
rule(q{'skip_transaction', tables => '{drops}'});
write_bad_row($_, 0) for qw(skips drops);
catch_up($source);
has_rows('skips', '1 2 4 5', '4|1|1', 'skip_change leaves out the change');
has_rows('drops', '1 5', '2|3|3', 'skip_transaction leaves out its transaction');
is( $source->query(
		q{SELECT DISTINCT sqlstate, message ~ 'key \(id\)=\(3\)' FROM tandem.exceptions}),
	'23514|t',
	'the exceptions have the cause');

write_backlog($source,
	'INSERT INTO skips VALUES (6, -1);
	 UPDATE skips SET v = -1 WHERE id = 1; UPDATE skips SET v = 7 WHERE id = 1'
);
catch_up($source);
has_rows('skips', '1 2 4 5', '4|3|3', 'an error is not hidden by a later change to its row');

# An error at the commit belongs to no one change.
on_each(\@targets, <<'SQL');
INSERT INTO shut SELECT;
CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON late INITIALLY DEFERRED
  FOR EACH ROW EXECUTE FUNCTION refuse();
ALTER TABLE late ENABLE ALWAYS TRIGGER refuse;
SQL
rule(q{'skip_change', 'TD001'});
write_bad_row('late', 0);
like($_, qr/not yet.*commit.*skip_transaction/, 'skip_change cannot help a refused commit')
  for wait_for_state($source, 'stopped');
rule(q{'skip_transaction', 'TD001'});
resume();
has_rows('late', '1 5', '2|3|3', 'skip_transaction can');

# Each rule is more specific than the one before, and has the other action.
my $base = 0;
for my $step (
	[ 'any error', '' ],
	[ 'a class', q{, '23'} ],
	[ 'a code', q{, '23514'} ],
	[ 'a target', q{, target => '%s'} ],
	[ 'a table', q{, tables => '{ranks}'} ],
	[ 'a table and a target', q{, target => '%s', tables => '{ranks}'} ])
{
	my ($action, $values) =
	  ($base += 10) % 20 ? ('skip_change', '1 2 4 5') : ('skip_transaction', '1 5');

	rule("'$action'" . $step->[1] =~ s/%s/$_/r) for $step->[1] =~ /%s/ ? qw(set row) : '';
	write_bad_row('ranks', $base);
	catch_up($source);
	each_is(\@targets, "SELECT string_agg(v::text, ' ' ORDER BY id) FROM ranks WHERE id > $base",
		$values, "the rule for $step->[0] wins");
}

rule(q{'skip_transaction', tables => '{high}'});
rule(q{'skip_change', '23514', tables => '{tree}'});
write_bad_row('tree', $_) for 0, 10;
catch_up($source);
has_rows('low', '1 2 4 5', '4|1|1', 'the rule for a parent covers its partitions');
has_rows('high', '11 15', '2|3|3', 'the rule for a partition wins over it');

$source->fails(
	q{SELECT tandem.on_error('s', 'stop', '235')}, '22023',
	qr/sqlstate/, 'a malformed SQLSTATE is refused');
$source->fails(
	q{SELECT tandem.on_error('s', 'ignore')}, '22023',
	qr/skip_change/, 'a wrong action gets the right ones');

done_testing();
