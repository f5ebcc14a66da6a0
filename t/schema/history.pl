# Test that a node's past and present are matched by OID and attnum, so that a rename is a rename.
# SEED chooses the random DDL, and ROUNDS says how often.

use strict;
use warnings;

use TandemTest;
use TandemTest::RandomDdl qw(new_playground new_round mutate definition_faults contents run_script);
use Test::More;

my $first = $ENV{SEED} // 1;
my $playground = new_playground();
my ($host, $present, $past) = @$playground{qw(host source target)};
my $script_sql = q{SELECT tandem.schema_history_script('target', 'source')};

# Runs DDL in the present, and tests the differences, and that the script carries them to the past.
sub history_is
{
	my ($ddl, $expected, $name) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	new_round($playground);
	$present->query($ddl);
	is( $host->query(
			q{SELECT string_agg(concat_ws(' ', kind, object_type, object), ', ')
			  FROM tandem.schema_history('target', 'source')}),
		$expected,
		$name);

	my $result = run_script($playground, $script_sql);

	ok($result->{ok}, "$name: the script runs") or diag("$result->{out}\n$result->{err}");
	same_data($present, $past, definitions => 1, name => "$name: rows and definitions follow");
	return $result->{out};
}

unlike(
	history_is(
		'ALTER TABLE customer RENAME TO client; ALTER TABLE client RENAME b TO temper;
		 ALTER TYPE mood RENAME TO humor; ALTER FUNCTION twice SET SCHEMA app',
		'changed function app.twice(integer), changed table public.client, '
		  . 'changed column public.client.temper, changed type public.humor',
		'what only mentions a renamed object has not changed'),
	qr/DROP|CREATE (?!OR REPLACE FUNCTION)/,
	'and nothing is made anew');
history_is(
	'ALTER TABLE log RENAME a TO t; ALTER TABLE log RENAME b TO a; ALTER TABLE log RENAME t TO b',
	join(', ', map { "changed column public.$_" } qw(log.a log.b log_old.a log_old.b)),
	'columns trade names');
history_is(
	q{ALTER TYPE mood RENAME VALUE 'sad' TO 't'; ALTER TYPE mood RENAME VALUE 'glad' TO 'sad';
	  ALTER TYPE mood RENAME VALUE 't' TO 'glad'; ALTER TYPE mood RENAME VALUE 'calm' TO 'still';
	  ALTER TYPE mood ADD VALUE 'calm' AFTER 'glad'; REFRESH MATERIALIZED VIEW totals},
	'changed type public.mood',
	'labels trade names, and a new one takes an old name');
history_is(
	'ALTER TABLE app.note DROP a; ALTER TABLE app.note ADD a text',
	'missing column app.note.a, extra column app.note.a',
	'a column that is dropped and added again is another');
history_is(
	'DROP TABLE app.note; CREATE TABLE app.note (id int, a text)',
	'missing table app.note, extra table app.note',
	'and so is such a table');
history_is(
	'DROP INDEX event_b_idx; CREATE INDEX ON event (b); TRUNCATE log_old;
	 INSERT INTO log_old VALUES (2, 160, 180, 200)',
	'', 'but not such an index, nor a table that has a new file');

for my $seed ($first .. $first + ($ENV{ROUNDS} // 10) - 1)
{
	new_round($playground);
	my $ddl = mutate($present, $seed, 4 + $seed % 17);
	my $result = run_script($playground, $script_sql);
	my ($expected, $found) = (contents($present, 'is_original'), contents($past, 'true'));
	my @faults = map { "the values of $_ differ" }
	  grep { $expected->{$_} ne ($found->{$_} // '') } keys %$expected;

	# The rows that a column had from a default that is gone cannot be made up.
	next if $result->{sqlstate} =~ /^2[23]/;
	push @faults, $result->{ok} ? definition_faults($playground) : $result->{err};
	is(join('', @faults), '', "seed $seed: the past has caught up")
	  or diag("$ddl\n-- the script\n$result->{out}");
}

done_testing();
