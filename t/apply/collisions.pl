# Test every kind of collision with every action.  Both batch modes must give the same rows and
# the same counts.

use strict;
use warnings;

use TandemTest;
use TandemTest::Streams    qw(catch_up);
use TandemTest::BatchModes qw(new_stream on_each each_is write_backlog wait_for_state);
use Test::More;

# Each table starts with rows 1 to 3.  Its targets then lose row 2 and gain row 9.
my %events = (
	insert => [ duplicate_insert => q{INSERT INTO %s VALUES (9, 'new')}, 23505, 'insert', 9 ],
	update => [ missing_update => q{UPDATE %s SET v = 'new' WHERE id = 2}, 'P0002', 'update', 2 ],
	delete => [ missing_delete => q{DELETE FROM %s WHERE id = 2}, 'P0002', 'delete', 2 ],
	key_missing => [ missing_update => q{UPDATE %s SET id = 5 WHERE id = 2}, 'P0002', 'update', 2 ],
	key_taken => [ duplicate_insert => q{UPDATE %s SET id = 9 WHERE id = 3}, 23505, 'update', 3 ],
	fleeting => [
		duplicate_insert => q{INSERT INTO %1$s VALUES (9, 'new'); DELETE FROM %1$s WHERE id = 9},
		23505, 'insert', 9
	]);

# The rows after 1, then
# inserts|updates|deletes|duplicate_inserts|missing_updates|missing_deletes|skipped.  Each table
# also has an update of row 1 before the collision, and one after it.
my %outcomes = (
	insert_overwrite => [ '3old 9new', '1|2|0|1|0|0|0' ],
	insert_skip => [ '3old 9own', '0|2|0|1|0|0|1' ],
	update_insert => [ '2new 3old 9own', '0|3|0|0|1|0|0' ],
	update_skip => [ '3old 9own', '0|2|0|0|1|0|1' ],
	delete_skip => [ '3old 9own', '0|2|0|0|0|1|1' ],
	key_missing_insert => [ '3old 5old 9own', '0|3|0|0|1|0|0' ],
	key_missing_skip => [ '3old 9own', '0|2|0|0|1|0|1' ],
	key_taken_overwrite => [ '9old', '0|3|0|1|0|0|0' ],
	key_taken_skip => [ '3old 9own', '0|2|0|1|0|0|1' ],
	fleeting_overwrite => [ '3old', '1|2|1|1|0|0|0' ]);
my @tables = (sort(keys %outcomes), map { "${_}_error" } sort keys %events);

my ($source, @targets) = new_stream(
	join '',
	(   map {
			"CREATE TABLE $_ (id int PRIMARY KEY, v text);
			 INSERT INTO $_ SELECT generate_series(1, 3), 'old';"
		} @tables),
	q{CREATE TABLE toasted (id int PRIMARY KEY, v text, body text);
	  ALTER TABLE toasted ALTER body SET STORAGE EXTERNAL;
	  INSERT INTO toasted SELECT n, 'old', repeat(n::text, 9000) FROM generate_series(1, 3) n});
on_each(
	\@targets, join '',
	(map { "DELETE FROM $_ WHERE id = 2; INSERT INTO $_ VALUES (9, 'own');" } @tables),
	'DELETE FROM toasted');

sub changes
{
	my ($table, $event) = @_;
	my $bystander = "UPDATE $table SET v = v || '+' WHERE id = 1;";

	return $bystander . sprintf($events{$event}[1], $table) . ";$bystander";
}

sub counts
{
	my ($table) = @_;

	return $source->query(
		'SELECT DISTINCT inserts, updates, deletes, duplicate_inserts,
		   missing_updates, missing_deletes, skipped'
		  . " FROM tandem.stream_tables WHERE table_name = 'public.$table'");
}

my $changes = '';
for my $table (sort keys %outcomes)
{
	my ($event, $action) = $table =~ /(.*)_(.*)/;

	$changes .=
	  "SELECT tandem.on_collision('s', tables => '{$table}', $events{$event}[0] => '$action');"
	  . changes($table, $event);
}
write_backlog(
	$source, $changes . q{
	SELECT tandem.on_collision('s', tables => '{toasted}', missing_update => 'insert',
	  missing_delete => 'skip');
	UPDATE toasted SET v = 'new';
	UPDATE toasted SET id = 7 WHERE id = 2; DELETE FROM toasted WHERE id = 3}
);
catch_up($source);

for my $table (sort keys %outcomes)
{
	each_is(
		\@targets,
		"SELECT string_agg(id || v, ' ' ORDER BY id) FROM $table",
		"1old++ $outcomes{$table}[0]",
		"$table: rows");
	is(counts($table), $outcomes{$table}[1], "$table: counts");
}
my $toasted = 'SELECT id, v, md5(body) FROM toasted ORDER BY 1';
each_is(
	\@targets, $toasted,
	$source->query($toasted),
	'an inserted update gets its unchanged large value from the source');

is( $source->query(
		'SELECT table_name, operation, old_row, new_row, sqlstate, count(*) FROM tandem.exceptions'
		  . q{ WHERE table_name LIKE '%skip' GROUP BY 1, 2, 3, 4, 5 ORDER BY 1})
	  . "\n",
	<<'ROWS', 'each skip is kept once for each destination');
public.delete_skip|delete|{"id": 2}||P0002|2
public.insert_skip|insert||{"v": "new", "id": 9}|23505|2
public.key_missing_skip|update|{"id": 2}|{"v": "old", "id": 5}|P0002|2
public.key_taken_skip|update|{"id": 3}|{"v": "old", "id": 9}|23505|2
public.update_skip|update|{"id": 2}|{"v": "new", "id": 2}|P0002|2
ROWS

for my $event (sort keys %events)
{
	my ($collision, undef, $sqlstate, $operation, $key) = @{ $events{$event} };
	my $table = "${event}_error";
	my $cause = qr/^$operation of table public.$table, key \(id\)=\($key\)/;

	write_backlog($source, changes($table, $event));
	like(
		$_,
		qr/$cause.*$sqlstate.*on_collision\($collision =>/,
		"$table: the stop names table, key and cure") for wait_for_state($source, 'stopped');
	each_is(
		\@targets,
		"SELECT string_agg(id || v, ' ' ORDER BY id) FROM $table",
		'1old+ 3old 9own',
		'... what came before it is applied');
	is(counts($table), '0|1|0|0|0|0|0', '... and only that is counted');

	on_each(\@targets, "DELETE FROM $table WHERE id = 9; INSERT INTO $table VALUES (2, 'old')");
	$source->query(q{SELECT tandem.resume_stream('s')});
	catch_up($source);
	each_is(
		\@targets,
		"TABLE $table ORDER BY 1",
		$source->query("TABLE $table ORDER BY 1"),
		'... once repaired, it goes on');
}

$source->fails(
	q{SELECT tandem.on_collision('s', missing_delete => 'insert')}, '22023',
	qr/missing_delete.*skip/s, 'a wrong action is refused');
$source->fails(q{SELECT tandem.on_collision('s')}, '22023', qr/no rule/, 'so is none');

done_testing();
