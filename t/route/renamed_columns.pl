# Test that routers and masks stay with their columns when those are renamed or dropped, also for
# changes that were made before that and are applied after it.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Streams qw(catch_up new_host);
use TandemTest::Routes  qw(routing_cluster stream_to has_rows withheld arrived);

my $cluster = routing_cluster();
my $away = new_cluster('away', wal_keep_size => '1GB');
my ($source, $store, %queries);

sub start
{
	my ($name, $sql) = @_;

	$source = new_host($cluster, $name, $sql);
	$store = new_database($away, $name);
	$source->query(q{SELECT tandem.add_node(}
		  . literal($name) . ', '
		  . literal($store->conninfo)
		  . q{, '1', 'stores')});
	return stream_to($source, 'full_identity => true', $store);
}

sub swap
{
	my ($table, $one, $other) = @_;

	return "ALTER TABLE $table RENAME $one TO x;
	   ALTER TABLE $table RENAME $other TO $one; ALTER TABLE $table RENAME x TO $other;";
}

sub check_rows
{
	my ($withheld, $name) = @_;

	catch_up($source);
	is(withheld($source), $withheld, "$name: the view");
	return has_rows($source, $store, \%queries, $name);
}

sub in_backlog
{
	my ($sql) = @_;

	return $source->query(
		"SELECT tandem.pause_stream('s'); $sql; SELECT tandem.resume_stream('s')");
}

start('masks', <<'SQL');
CREATE TABLE masked (id int PRIMARY KEY, card text, note text);
CREATE TABLE excluded (id int PRIMARY KEY, note text, card text);
CREATE TABLE plain (id int PRIMARY KEY, note text);
INSERT INTO masked VALUES (1, 'LEAK1', 'ours');
INSERT INTO excluded VALUES (1, 'ours', 'LEAK2');
INSERT INTO plain VALUES (1, 'ours');
SELECT tandem.map_table('stores', 'masked', expressions => '{"card": "left(card, 1)"}');
SELECT tandem.map_table('stores', 'excluded', exclude_columns => '{card}');
SQL
%queries = (
	masked => 'SELECT id, left(card, 1), note FROM masked',
	excluded => 'SELECT id, note, NULL FROM excluded',
	plain => 'SELECT id, note FROM plain');

$source->query('ALTER TABLE plain ADD secret text');
$queries{plain} = 'SELECT id, note, NULL FROM plain';
in_backlog(
		swap(qw(masked card note))
	  . swap(qw(plain note secret))
	  . q{INSERT INTO masked VALUES (2, 'LEAK3', 'ours');
	      INSERT INTO plain VALUES (2, 'ours', 'LEAK4');}
	  . swap(qw(masked card note)) . swap(qw(plain note secret)));
check_rows('plain.secret', 'names that were swapped and swapped back mislead no mask');

# The source describes the table afterwards exactly as it did before.
$source->query(q{INSERT INTO excluded VALUES (2, 'ours', 'LEAK5')});
catch_up($source);
$source->query(<<'SQL');
BEGIN;
ALTER TABLE excluded DROP note;
ALTER TABLE excluded RENAME card TO note;
ALTER TABLE excluded ADD card text;
INSERT INTO excluded VALUES (3, 'LEAK6');
COMMIT;
SELECT tandem.approve('stores', '{excluded}');
SQL
$queries{excluded} = q{VALUES (1, 'ours', NULL), (2, 'ours', NULL)};
check_rows('excluded plain.secret',
	'an excluded column under another name withholds its table, even if that is approved');

$source->query(q{SELECT tandem.map_table('stores', 'excluded', exclude_columns => '{note}')});
$queries{excluded} = 'SELECT id, NULL, card FROM excluded';
check_rows('plain.secret', 'until it is mapped again');

in_backlog(q{INSERT INTO masked VALUES (3, 'LEAK7', 'ours'); ALTER TABLE masked DROP note});
$queries{masked} = 'SELECT id, left(card, 1) FROM masked';
check_rows('plain.secret', 'a column that is dropped in a backlog is dropped on the node');

start('routers', <<'SQL');
CREATE TABLE client (id int PRIMARY KEY, old int, store int, note text);
CREATE TABLE stock (film int PRIMARY KEY, store int, old int);
CREATE TABLE film (id int PRIMARY KEY, note text);
CREATE TABLE poster (id int PRIMARY KEY, note text);
INSERT INTO client VALUES (1, 1, 1, 'ours');
INSERT INTO stock VALUES (1, 1, 2), (2, 2, 1), (3, 1, 2), (4, 2, 1);
INSERT INTO film VALUES (1, 'ours'), (2, 'LEAK8');
INSERT INTO poster TABLE film;
SELECT tandem.route_by_column('stores', '{client}', 'store');
SELECT tandem.route_by_lookup('stores', '{film}', 'id', 'stock', 'film', 'store');
SELECT tandem.route_by_query('stores', '{poster}', 'SELECT store FROM stock WHERE film = r.id');
SQL
%queries = (
	client => 'SELECT * FROM client WHERE store = 1',
	map { $_ => "SELECT * FROM $_ WHERE id = 1" } qw(film poster));

$source->query(q{UPDATE film SET note = note; UPDATE poster SET note = note});
catch_up($source);
$source->query(
	swap(qw(stock store old)) . q{INSERT INTO film VALUES (3, 'ours'), (4, 'LEAK9');
	      INSERT INTO poster SELECT * FROM film WHERE id > 2}
);
check_rows(
	'film poster',
	'columns that trade names in a lookup table, or in one that a query reads, '
	  . 'withhold the routed table');
$source->query(swap(qw(stock store old)));
$queries{$_} = "SELECT * FROM $_ WHERE id IN (1, 3)" for qw(film poster);
check_rows('', 'until they have their names back');

in_backlog(swap(qw(client store old))
	  . q{INSERT INTO client VALUES (2, 1, 2, 'LEAK10'), (3, 2, 1, 'ours');}
	  . swap(qw(client store old)));
check_rows('', 'names that were swapped and swapped back mislead no router');

# The change has the very names that the table ends with: id, store, old, note.
in_backlog(swap(qw(client store old))
	  . q{INSERT INTO client VALUES (4, 1, 2, 'LEAK11');}
	  . swap(qw(client store old))
	  . 'ALTER TABLE client DROP old, DROP note; ALTER TABLE client ADD old int, ADD note text');
check_rows('', 'nor if columns were dropped and added after that');

is(arrived($store, 'LEAK\d+|ours'), 'ours', 'nothing hidden was ever written on the node');

done_testing();
