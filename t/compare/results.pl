# Test what a compare reports: its modes, the differences, its errors, the boundary keys and the
# HTML report.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(new_targets compare_call verdict repair table_counts);
use TandemTest::Jobs    qw(last_job);
use TandemTest::Streams qw(new_host);
use Test::More;

my $tables = <<'SQL';
CREATE TABLE items (id int PRIMARY KEY, price numeric, note text, sold boolean);
INSERT INTO items SELECT n, n * 1.0, 'item ' || n, false FROM generate_series(1, 100) n;
CREATE TABLE log (line text);
INSERT INTO log VALUES ('a'), ('a'), ('a'), ('b');
SQL
my $cluster = new_cluster('main');
my $source = new_host($cluster, 'source', $tables);
my @targets = new_targets($source, $cluster, $tables);

sub shown
{
	my ($columns, $clauses) = @_;

	return $source->query("SELECT $columns FROM tandem.differences WHERE job_id = "
		  . last_job($source)
		  . ($clauses // ''));
}

for my $target (@targets)
{
	my $digest = $target->name;

	is( $source->query(
			'SELECT state, equal, tables, rows FROM '
			  . compare_call($target, 'fail_on_difference => true')),
		'done|t|2|104',
		"$digest: equal tables raise no error");
	$target->query(<<'SQL');
UPDATE items SET price = 1.00, note = '<script>' WHERE id = 1;
DELETE FROM items WHERE id IN (2, 3);
INSERT INTO items VALUES (200, NULL, '', true);
DELETE FROM log;
INSERT INTO log VALUES ('a'), ('b'), ('c'), ('c');
SQL

	is(verdict($source, $target), 'f|4|3|1|0', 'mode rows');
	my $changed = join '|', 'public.items|changed|{"id": 1}|{price,note}',
	  '{"id": 1, "note": "item 1", "sold": false, "price": 1.0}',
	  '{"id": 1, "note": "<script>", "sold": false, "price": 1.00}';
	is( shown('table_name, kind, key, columns, source_row, target_row', ' ORDER BY 1, 3, 2') . "\n",
		<<"END", '... shows which and how');
$changed
public.items|missing|{"id": 2}||{"id": 2, "note": "item 2", "sold": false, "price": 2.0}|
public.items|missing|{"id": 3}||{"id": 3, "note": "item 3", "sold": false, "price": 3.0}|
public.items|extra|{"id": 200}|||{"id": 200, "note": "", "sold": true, "price": null}
public.log|extra||||{"line": "c"}
public.log|extra||||{"line": "c"}
public.log|missing|||{"line": "a"}|
public.log|missing|||{"line": "a"}|
END

	my $page = $source->query('SELECT tandem.report(' . last_job($source) . ')');
	my $differences = qr/Differences.*changed.*item 1.*&#60;script&#62;/s;
	like(
		$page,
		qr/The nodes differ.*Tables that differ.*public\.items.*$differences/s,
		'... also in the report');
	unlike($page, qr/<script/, '... where values stay text');
	is($source->query('SELECT count(*) FROM tandem.compare_scratch'),
		0, '... and leaves no scratch');

	$source->fails(
		'SELECT ' . compare_call($target, 'fail_on_difference => true'),
		'22000',
		qr/node "$digest" differs.*missing: 4, extra: 3, changed: 1.*tandem\.repair\(\d+\)/s,
		'fail_on_difference');
	is(shown('count(*)'), 8, '... whose differences outlive the error');

	is(verdict($source, $target, q{mode => 'COUNT'}),
		'f|1|0|0|0', 'mode count sees only the surplus');
	$source->fails(
		"SELECT tandem.$_(" . last_job($source) . ')',
		'55000',
		qr/only counted/,
		"... and $_ refuses it") for qw(repair repair_script);

	is(verdict($source, $target, q{mode => 'keys'}),
		'f|4|3|0|0', 'mode keys sees no change, and whole rows without a key');
	is(repair($source), '4|3|0', '... nor does its repair');
	is(verdict($source, $target), 'f|0|0|1|0', '... so that the change is left');

	$target->query(
		q{UPDATE items SET sold = true; INSERT INTO log SELECT 'z' FROM generate_series(1, 9)});
	is(verdict($source, $target, 'max_differences => 5'),
		'f|0|9|100|0', 'max_differences leaves the counts exact');
	is(shown('count(*)', ' GROUP BY table_name'), "5\n5", '... and caps the rows of each table');

	my $job = last_job($source);
	$source->query("SELECT tandem.repair_script($job)");
	is($target->query('SELECT count(*) FROM items WHERE sold'),
		100, 'making the script changes nothing');
	is(repair($source, $job), '0|9|100', 'the repair goes past the cap');
	same_data($source, $target);
	$source->fails(
		'SELECT tandem.repair(' . last_job($source) . ')',
		'55000',
		qr/It is a repair job/,
		'only a compare can be repaired');
	is(repair($source, $job), '0|0|0', 'a second repair finds nothing to do');
}

my $target = $targets[0];
verdict($source, $target);
like(
	$source->query('SELECT tandem.report(' . last_job($source) . ')'),
	qr/The nodes are equal/,
	'the report of equal nodes');

# The compare's findings only say where to look.
$target->query('DELETE FROM items WHERE id <= 3');
verdict($source, $target);
$source->query(q{UPDATE items SET note = 'newer' WHERE id = 1; DELETE FROM items WHERE id = 2});
is(repair($source), '2|0|0', 'a repair reads the source afresh');
same_data($source, $target);

# The example of docs/planning.md.
$_->query('CREATE TABLE t (k int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 100)')
  for $source, $target;
$source->query(<<'SQL');
SELECT tandem.create_boundaries('t', keys => 7);
DELETE FROM t WHERE k BETWEEN 11 AND 20 OR k BETWEEN 31 AND 35;
INSERT INTO t SELECT generate_series(101, 115);
SQL
my $cuts = q{SELECT string_agg(predicate, '; ' ORDER BY part) FROM tandem.predicates('t', 4)};
is( $source->query($cuts),
	'k < 26; k >= 26 AND k < 51; k >= 51 AND k < 76; k >= 76',
	'the cuts stay while the rows change');
is(verdict($source, $target, q{tables => '{t}'}), 'f|15|15|0|0', 'a compare');
is( $source->query(
		q{SELECT string_agg(key[1], ' ' ORDER BY ordinal) FROM tandem.boundaries
		    WHERE table_name = 'public.t'}
	),
	'23 41 53 66 78 91 103',
	'... refreshes the stored keys');
is( $source->query($cuts),
	'k < 41; k >= 41 AND k < 66; k >= 66 AND k < 91; k >= 91',
	'... and the cuts move');

$source->query(
	'CREATE ROLE other LOGIN;
	 GRANT USAGE ON SCHEMA tandem TO other;
	 GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA tandem TO other'
);
my $other = $source->with(user => 'other');
is($other->query("SELECT count(*) FROM tandem.$_"), 0, "another role sees nothing in $_")
  for qw(differences comparisons repairs);
$other->fails(
	"SELECT tandem.$_(" . last_job($source) . ')',
	'42704',
	qr/does not exist/,
	"... and gets no $_") for qw(repair repair_script);
$other->fails(
	q{SELECT tandem.digest_sums('TABLE t', 0)},
	'42501',
	qr/permission denied/,
	'... nor a digest of what it may not read');

done_testing();
