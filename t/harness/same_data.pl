# Test same_data() and the other functions of the test library.  All other tests rely on
# same_data(), so it must find every kind of difference, and report none between equal databases.

use strict;
use warnings;

use IPC::Run;
use TandemTest;
use Test::More;

my $cluster = new_cluster('main', work_mem => '5MB');

sub restored_copy
{
	my ($source, $name) = @_;
	my $target = new_database($cluster, $name);

	IPC::Run::run([ qw(pg_dump -Fc -Z0 -d), $source->conninfo ],
		'|', [ qw(pg_restore -e -d), $target->conninfo ])
	  or BAIL_OUT("could not restore $name");
	return $target;
}

my $source = new_database($cluster, q{the source's});
$source->query(<<'SQL');
CREATE TABLE items (id int PRIMARY KEY, price numeric, note text, ratio float8, seen timestamptz);
INSERT INTO items VALUES (1, 1.0, NULL, 0.1, '2020-01-02 03:04+00'), (2, 2, E'a\nb', 0, NULL);
CREATE TABLE twins (a text, b text);
INSERT INTO twins VALUES ('x', 'yz'), ('x', 'yz');
CREATE TABLE heir () INHERITS (twins);
CREATE MATERIALIZED VIEW nothing AS SELECT WHERE false;
CREATE SEQUENCE counter;
SELECT lo_from_bytea(5000, 'large');
CREATE SCHEMA "Z z";
CREATE TABLE "Z z".no_columns ();
INSERT INTO "Z z".no_columns DEFAULT VALUES;
SQL

my $duplicate = restored_copy($source, 'twin');
$duplicate->query(<<'SQL');
ALTER DATABASE twin SET TimeZone = 'Asia/Tokyo';
ALTER DATABASE twin SET DateStyle = German;
ALTER DATABASE twin SET extra_float_digits = -5;
UPDATE items SET id = id WHERE id = 1;
CREATE EXTENSION pg_tandem;
SQL
same_data(
	$source, $duplicate,
	definitions => 1,
	name => 'settings, row order and the extension are no difference');

my $targets = 0;

sub changed_copy
{
	my ($change) = @_;
	my $target = new_database($cluster, 'target' . ++$targets, 'TEMPLATE twin');

	$target->query($change);
	return $target;
}

for my $case (
	[ 'DELETE FROM items WHERE id = 2', qr/^public\.items: 1 only on the source/ ],
	[ 'INSERT INTO items VALUES (3)', qr/^public\.items: 1 only on the target/ ],
	[ 'UPDATE items SET price = 1.00 WHERE id = 1', qr/^public\.items: .*1\.00/ ],
	[ q{UPDATE items SET note = '' WHERE id = 1}, qr/^public\.items: 1 only/ ],
	[
		'UPDATE items SET ratio = 0.1 + 2e-17 WHERE id = 1',
		qr/^public\.items: .*0\.10000000000000002/
	],
	[ 'ALTER TABLE items RENAME note TO notes', qr/^public\.items: .*notes/ ],
	[ q{UPDATE twins SET a = 'xy', b = 'z'}, qr/^public\.twins: 2 only on the source/ ],
	[ 'INSERT INTO twins TABLE twins', qr/^public\.twins: 2 only on the target/ ],
	[ q{INSERT INTO heir VALUES ('x', 'yz')}, qr/^public\.heir: 1 only on the target/ ],
	[ 'DELETE FROM "Z z".no_columns', qr/^"Z z"\.no_columns: 1 only on the source/ ],
	[ 'DROP TABLE items', qr/^public\.items: missing on the target/ ],
	[ 'CREATE TABLE more ()', qr/^public\.more: missing on the source/ ],
	[ 'REFRESH MATERIALIZED VIEW nothing WITH NO DATA', qr/^public\.nothing: .*not populated/ ],
	[ q{SELECT nextval('counter')}, qr/^public\.counter: 1 only/ ],
	[ q{SELECT lo_put(5000, 0, 'L')}, qr/^large objects: 1 only/ ])
{
	my ($change, $pattern) = @$case;

	like(join("\n", differences($source, changed_copy($change))),
		qr/$pattern.*\z/, "sees only: $change");
}

my $target =
  changed_copy(q{CREATE INDEX ON items (note); SELECT nextval('counter'), lo_unlink(5000)});
same_data(
	$source, $target,
	rows_only => 1,
	name => 'rows_only overlooks sequences and large objects');
same_data($source, $target, schema => 'Z z', name => 'schema overlooks the other schemas');
like(
	join("\n", differences($source, $target, rows_only => 1, definitions => 1)),
	qr/^definitions: 1 only on the target.*CREATE INDEX/,
	'definitions sees an index');
is_deeply(
	[ differences($source, $target, schema => 'misspelt') ],
	['the source has nothing to compare'],
	'comparing nothing is no success');

my $cases = new_database($cluster, 'cases')->load_cases;
my $drifted = restored_copy($cases, 'drifted');
is_deeply([ differences($cases, $drifted, definitions => 1) ],
	[], 'the cases survive pg_dump and pg_restore');
$drifted->run_files(map { "t/cases/$_.drift.sql" } case_names('drift'));
my %schemas = map { /^"?(\w+)/ ? ($1 => 1) : () } differences($cases, $drifted);
is_deeply(
	[ sort keys %schemas ],
	[ case_names('drift') ],
	'sees the drift of every case that has one');

SKIP:
{
	skip_without_pagila();
	is(new_database($cluster, 'pagila')->load_pagila->query('SELECT count(*) FROM film'),
		1000, 'Pagila loads');
}

is($source->query('SHOW work_mem'), '5MB', 'a cluster takes settings');
$source->fails('SELECT 1 / 0', '22012', qr/division by zero/, 'an error shows its SQLSTATE');

my $holder = $source->session;
is($holder->query('BEGIN; LOCK items; SELECT count(*) FROM items'), 2, 'a session stays open');
my $waiter = $source->background(q{DO $$ BEGIN RAISE NOTICE 'about to wait'; END $$; TABLE items});
$waiter->wait_for_message(qr/about to wait/);
$source->wait_for('SELECT count(*) FROM pg_locks WHERE NOT granted', 1);
is($waiter->signal('INT')->finish->{sqlstate}, '57014', 'Ctrl-C cancels a query in the background');
$holder->finish;

done_testing();
