# Test how copies, compares and repairs treat withheld tables and columns, and that approvals
# survive a dump and restore.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(system_or_bail);
use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(copy_to tables_of);
use TandemTest::Streams qw(new_host);
use TandemTest::Routes  qw(routing_cluster new_store has_rows withheld);

my $TABLES = <<'SQL';
CREATE TABLE client (id int PRIMARY KEY, gone int, store int, card text, note text);
CREATE TABLE film (id int PRIMARY KEY, gone int, title text);
CREATE TABLE tag (name text);
CREATE TABLE rating (id int PRIMARY KEY);
ALTER TABLE client DROP gone;
ALTER TABLE film DROP gone;
INSERT INTO client VALUES (1, 1, 'secret', 'ours'), (2, 2, 'secret', 'theirs');
INSERT INTO film VALUES (1, 'first');
SQL
my $ROUTES = q{SELECT tandem.route_by_column('%2$s', '{client}', 'store', source => '%1$s');}
  . q{SELECT tandem.map_table('%2$s', 'client', expressions => '{"card": "left(card, 1)"}',
        source => '%1$s');};
my $NEWS = <<'SQL';
CREATE TABLE backup AS TABLE client;
CREATE MATERIALIZED VIEW cards AS SELECT card FROM backup;
ALTER TABLE film ADD cost text NOT NULL DEFAULT 'secret',
  ADD loud text GENERATED ALWAYS AS (upper(cost)) STORED NOT NULL;
ALTER TABLE film ADD CHECK (cost IS NOT NULL), ADD CHECK (coalesce(cost, '') <> '') NOT VALID;
CREATE DOMAIN present AS int CHECK (VALUE IS NOT NULL);
CREATE DOMAIN grade AS present;
ALTER TABLE rating ADD grade grade DEFAULT 1;
ALTER TABLE tag ADD id serial PRIMARY KEY;
SQL
my $WITHHELD = 'backup film.cost film.loud rating rating.grade tag tag.id';
my %QUERIES = (
	client => 'SELECT id, store, left(card, 1), note FROM client WHERE store = 1',
	film => 'SELECT id, title, NULL, NULL FROM film');

my $cluster = routing_cluster();
my $source = new_host($cluster, 'source', $TABLES . sprintf $ROUTES, 'local', 'stores');
my ($first, $later) = map { new_store($source, $_, 1) } qw(first later);

$first->query('CREATE TABLE film (id int); INSERT INTO film VALUES (1)');
$source->fails(q{SELECT tandem.copy('first')}, '55000', qr/film/, 'a first copy is refused');
$source->query('CREATE TABLE early (id int)');
is(withheld($source), '', 'nothing is new to a group that has been sent nothing');
$first->query('DROP TABLE film');
copy_to($source, $first);

$source->query($NEWS);
is(withheld($source), $WITHHELD, 'new tables and columns are withheld, and a table with a new key');
like(
	$source->query(q{SELECT level, problem FROM tandem.preflight('later')}),
	qr/^warning\|table public.backup is withheld/m,
	'preflight warns');
like(
	copy_to($source, $later),
	qr/WARNING: .* column "cost" of table public.film is withheld/,
	'so does a copy');
is(tables_of($later), 'public.client public.early public.film', 'which creates no withheld table');
has_rows($source, $later, \%QUERIES, 'and leaves a withheld column null, whatever its default');
is($source->query($source->query(q{SELECT tandem.explain_route('backup', 'later')})),
	'', 'explain_route selects none of its rows');

$later->query('DELETE FROM film');
is( $source->query(
		q{SELECT equal IS TRUE, missing
		    FROM tandem.compare('later', '{backup, film}', rechecks => 0)}
	),
	'f|1',
	'a compare is not green');
like(
	$source->query(
		q{SELECT error FROM tandem.job_tables
		    WHERE table_name = 'public.backup' AND error IS NOT NULL}
	),
	qr/is withheld/,
	'and names the table');
$source->query(q{SELECT tandem.repair(max(job_id)) FROM tandem.jobs});
has_rows($source, $later, \%QUERIES, 'a repair sends no withheld column');

$source->fails(
	q{SELECT tandem.copy('later', '{backup, film}')}, '55000',
	qr/film/, 'a copy that names a table is refused');
is(withheld($source), $WITHHELD, 'and has approved nothing, nor has the compare');

sub dump_and_restore
{
	my ($from, $to) = @_;
	my $file = PostgreSQL::Test::Utils::tempdir() . '/dump';

	system_or_bail('pg_dump', '-f', $file, '-d', $from->conninfo);
	system_or_bail(
		'psql', '-Xq', '-v', 'ON_ERROR_STOP=1', '-o', "$file.out",
		'-f', $file, '-d', $to->conninfo);
	return $to;
}

my $restored = dump_and_restore($source, new_database($cluster, 'restored'));
my $third = new_store($restored, 'third', 1);

is(withheld($restored), $WITHHELD, 'a restored host withholds the same');
copy_to($restored, $third);
has_rows($restored, $third, \%QUERIES, 'and sends the same');

copy_to($source, $later, q{tables => '{backup}'});
has_rows($source, $later, { backup => 'TABLE backup' }, 'naming a table approves it');
$source->query(
	q{DROP TABLE early;
	  CREATE TABLE early (id int);
	  SELECT tandem.approve('stores', '{film, rating, tag}')}
);
is(withheld($source), 'early', 'a table that is made again is new');
$source->fails(
	q{SELECT tandem.approve('stors', '{early}')},
	'42704',
	qr/has no routers or mappings/,
	'approve refuses an unknown group');
$source->fails(
	q{SELECT tandem.approve('stores', NULL)}, '22004',
	qr/tables/, 'and does not take NULL for all');
$source->fails(
	q{SELECT tandem.set_group('stores', 'maybe')}, '22023',
	qr/new_tables/, 'set_group takes two words');

$source->query(<<'SQL');
CREATE TABLE visit (id int PRIMARY KEY, client int REFERENCES client);
INSERT INTO visit VALUES (1, 1), (2, 2);
SELECT tandem.route_by_parent('stores', '{visit}', 'client');
SQL
my $staging = new_store($source, 'staging', 1);

copy_to($source, $staging);
$source->query(
	q{SELECT tandem.drop_router(max(router_id)) FROM tandem.routers;
	  UPDATE client SET note = 'changed'}
);
copy_to($source, $staging, q{if_exists => 'truncate'});
is($staging->query('SELECT visit.*, note FROM visit, client'),
	'1|1|changed', 'a refresh leaves a withheld table as it is, though it refers to another');
$source->query('DROP TABLE visit');

# A source without the extension.
my $remote = new_store($source, 'remote', 'remote', 'sources');
my ($before, $after) = map { new_store($source, $_, 1, 'branches') } qw(before after);

$remote->query($TABLES . 'CREATE TABLE sale (id int, store int) PARTITION BY RANGE (id)');
$source->query(
	sprintf($ROUTES, 'remote', 'branches')
	  . q{SELECT tandem.route_by_column('branches', '{sale}', 'store', source => 'remote')});
$source->fails(
	q{SELECT tandem.copy('before')},
	'55000',
	qr/has some for source "remote"/,
	'a group is refused under another source name');
$source->query(q{SELECT tandem.approve('stores', '{early}')});
copy_to($source, $before, q{source => 'remote'});
$remote->query($NEWS
	  . 'CREATE TABLE sale_1 PARTITION OF sale DEFAULT; ALTER TABLE sale DETACH PARTITION sale_1');
$WITHHELD =~ s/ tag / sale_1 tag /;
is(withheld($source), $WITHHELD, 'a partition that was never seen under its parent is withheld');

my $moved = dump_and_restore($remote, new_database($cluster, 'moved'));

$source->query(q{SELECT tandem.alter_node('remote', } . literal($moved->conninfo) . ')');
is(withheld($source), $WITHHELD, 'a restored source is matched by names');
copy_to($source, $after, q{source => 'remote'});
has_rows($moved, $after, \%QUERIES, 'and sends the same');

$moved->query(
	'ALTER TABLE client RENAME card TO x;
	 ALTER TABLE client RENAME note TO card; ALTER TABLE client RENAME x TO note'
);
$source->query(q{SELECT tandem.alter_node('remote', }
	  . literal(dump_and_restore($moved, new_database($cluster, 'swapped'))->conninfo)
	  . ')');
like(withheld($source), qr/\bclient /, 'but not if columns had traded names before the dump');

$source->query(q{SELECT tandem.alter_node('remote', 'host=/nonexistent dbname=remote')});
like(
	$source->query('SELECT source, table_name, reason FROM tandem.withheld'),
	qr/^remote\|\|unknown: /,
	'the view says so if a source is away');

done_testing();
