# Test that what routers, mappings and withholding imply on a target is no difference, that a repair
# leaves it alone, and that real drift on such a target is still found.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Definitions qw(schema_rows no_difference repair_schema);
use TandemTest::Jobs        qw(copy_to);
use TandemTest::Routes      qw(routing_cluster new_store);
use TandemTest::Streams     qw(new_host catch_up);

my $source = new_host(routing_cluster(), 'source', <<'SQL');
CREATE TABLE client (
  id serial PRIMARY KEY, store int NOT NULL, card text NOT NULL, phone text NOT NULL,
  secret text NOT NULL DEFAULT 'x', code text UNIQUE);
CREATE INDEX ON client (secret);
CREATE VIEW secrets AS SELECT secret FROM client;
CREATE TABLE sale (id int PRIMARY KEY, store int, client int REFERENCES client);
CREATE TABLE visit (id int, store int, client int REFERENCES client, PRIMARY KEY (id))
  PARTITION BY RANGE (id);
CREATE TABLE visit_1 PARTITION OF visit FOR VALUES FROM (0) TO (10);
CREATE TABLE visit_2 PARTITION OF visit DEFAULT PARTITION BY HASH (id);
CREATE TABLE visit_2_0 PARTITION OF visit_2 FOR VALUES WITH (MODULUS 1, REMAINDER 0);
CREATE TABLE film (id int PRIMARY KEY, title text);
CREATE VIEW titles AS SELECT title FROM film;
CREATE TABLE stock (id serial PRIMARY KEY, film int, n int CHECK (n > 0));
CREATE INDEX ON stock (film);
CREATE VIEW stocked AS SELECT id FROM stock;
CREATE TABLE loan (id int PRIMARY KEY, stock int REFERENCES stock);
CREATE TABLE price (id int PRIMARY KEY, amount int);
CREATE TABLE tag (name text NOT NULL, uses int);

INSERT INTO client VALUES (1, 1, 'a', 'b', 'c', 'd'), (2, 2, 'e', 'f', 'g', 'h');
INSERT INTO sale VALUES (1, 1, 2);
INSERT INTO visit VALUES (1, 1, 2), (11, 1, 2);
INSERT INTO film VALUES (1, 'first');
INSERT INTO stock (film, n) VALUES (1, 1);

SELECT tandem.route_by_column('stores', '{client, sale, visit}', 'store');
SELECT tandem.map_table('stores', 'client', exclude_columns => '{secret}',
                        expressions => '{"card": "md5(card)"}');
SELECT tandem.map_table('stores', 'stock', target_table => 'shop.inventory');
SELECT tandem.map_table('stores', 'price', target_table => 'shop.price_1');
SELECT tandem.map_table('stores', 'tag', target_table => 'public.label', key_columns => '{name}');
SQL
my $MAPPED = <<'SQL';
CREATE SCHEMA shop;
CREATE TABLE shop.inventory (n int CHECK (n > 0), id serial PRIMARY KEY, film int);
CREATE INDEX by_film ON shop.inventory (film);
CREATE TABLE shop.price (id int PRIMARY KEY, amount int) PARTITION BY RANGE (id);
CREATE TABLE shop.price_1 PARTITION OF shop.price FOR VALUES FROM (0) TO (100);
CREATE TABLE shop.price_2 PARTITION OF shop.price DEFAULT;
CREATE TABLE label (name text PRIMARY KEY, uses int);
SQL
my ($first, $later) = map { new_store($source, $_, 1) } qw(first later);

# Tests that a store has no difference, and that not even a repair which may drop things has work.
sub is_left_alone
{
	my ($store, $name) = @_;

	no_difference($source, $store, $name);
	return is(repair_schema($source, $store, 'drop_extra => true'), '', '... and needs no repair');
}

$_->query($MAPPED) for $first, $later;
copy_to($source, $first);
isnt($first->query('SELECT count(*) FROM pg_constraint WHERE NOT convalidated'),
	0, 'a routed copy has foreign keys that are not valid');
is_left_alone($first, '... but no difference');

$source->query(<<'SQL');
CREATE TABLE backup (id serial PRIMARY KEY, card text, film int REFERENCES film);
CREATE VIEW cards AS SELECT card FROM backup;
ALTER TABLE film ADD cost text NOT NULL DEFAULT 'secret' CHECK (cost IS NOT NULL),
  ADD serial_number int GENERATED ALWAYS AS IDENTITY,
  ADD loud text GENERATED ALWAYS AS (upper(cost)) STORED NOT NULL;
CREATE INDEX ON film (cost);
CREATE OR REPLACE VIEW titles AS SELECT title, cost FROM film;
ALTER TABLE visit ADD note text NOT NULL DEFAULT '';
SQL
is_left_alone($first, 'a target may lack withheld tables and columns');
like(
	$source->attempt("SELECT tandem.$_('first')")->{err},
	qr/WARNING:.*public\.backup.*withheld/,
	"... and $_ names them") for qw(compare_schema repair_schema);
copy_to($source, $later);
is_left_alone($later, '... or have those columns without their constraints');

$source->query(q{SELECT tandem.approve('stores', '{backup}')});
is( schema_rows($source, $first),
	"missing table public.backup\nmissing sequence public.backup_id_seq\nmissing view public.cards",
	'an approved table is missing');
repair_schema($source, $_) for $first, $later;
is_left_alone($first, '... until a repair creates it');

$first->query(<<'SQL');
ALTER TABLE client ALTER card DROP NOT NULL, DROP CONSTRAINT client_code_key;
ALTER TABLE sale DROP CONSTRAINT sale_client_fkey;
ALTER TABLE visit_1 DROP CONSTRAINT visit_client_fkey;
ALTER TABLE backup DROP CONSTRAINT backup_film_fkey,
  ADD FOREIGN KEY (film) REFERENCES film NOT VALID;
ALTER TABLE shop.inventory ALTER n TYPE bigint;
DROP INDEX shop.by_film;
ALTER TABLE label ADD color text;
SQL
is(schema_rows($source, $first) . "\n", <<'ROWS', 'real drift is found');
changed constraint public.backup.backup_film_fkey
changed column public.client.card
missing constraint public.client.client_code_key
extra column public.label.color
missing constraint public.sale.sale_client_fkey
missing constraint public.visit_1.visit_client_fkey
changed column shop.inventory.n
missing index shop.stock_film_idx
ROWS
repair_schema($source, $first, 'drop_extra => true');
is_left_alone($first, '... and repaired');
is( $first->query(
		q{SELECT count(*) FROM pg_attribute WHERE attname IN ('cost', 'loud', 'serial_number')}),
	0,
	'... without any withheld column');

$first->query('DROP TABLE client CASCADE');
repair_schema($source, $first);
is_left_alone($first, 'a masked table can be created again');

# A stream gives the source's tables a full identity, and does not move the target's sequences.
my $office = new_host($source->cluster, 'office', <<'SQL');
CREATE TABLE sale (id serial PRIMARY KEY, store int);
CREATE TABLE note (body text);
SELECT tandem.route_by_column('stores', '{sale}', 'store');
SQL
my $branch = new_store($office, 'branch', 1);

copy_to($office, $branch);
$office->query(q{SELECT tandem.create_stream('s', full_identity => true)});
$office->query(q{SELECT tandem.add_destination('s', 'branch', copy => false)});
$office->query('INSERT INTO sale (store) VALUES (1), (2)');
catch_up($office);
no_difference($office, $branch, 'a destination that is streaming has no difference');
$office->query(q{SELECT tandem.drop_stream('s')});
like(schema_rows($office, $branch), qr/^behind sequence/m, '... until its stream is dropped');

done_testing();
