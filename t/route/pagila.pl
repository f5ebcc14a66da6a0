# Test all six kinds of router by feeding two stores from Pagila.  Plain SQL on the source gives
# the rows that each store must hold.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(verdict repair);
use TandemTest::Streams qw(catch_up new_host);
use TandemTest::Routes  qw(routing_cluster new_store stream_to has_rows);
use Test::More;

plan skip_all => 'Pagila is absent' if !-d TandemTest::Database::pagila_directory();

my $cluster = routing_cluster();
my $source = new_host($cluster, 'source', '')->load_pagila;
my %stores = map { $_ => new_store($source, "store$_", $_) } 1, 2;

$source->query(<<'SQL');
CREATE TABLE city_store (city_id int, store text, PRIMARY KEY (city_id, store));
INSERT INTO city_store SELECT city_id, CASE WHEN city_id % 50 = 0 THEN 'all'
  ELSE (city_id % 3)::text END FROM city;
CREATE FUNCTION stores_of(a actor) RETURNS text[] LANGUAGE sql
  AS $$SELECT CASE WHEN a.last_name < 'H' THEN '{1}' WHEN a.last_name < 'P' THEN '{1,2}'
    ELSE '{2}' END::text[]$$;
SELECT tandem.route_by_column('stores', '{customer,inventory}', 'store_id');
SELECT tandem.route_by_parent('stores', '{rental}', 'customer');
SELECT tandem.route_by_parent('stores', '{payment}', 'rental', '{rental_id}');
SELECT tandem.route_by_filter('stores', '{staff}', 'store_id % 2 + 1 = :external_id');
SELECT tandem.route_by_lookup('stores', '{address}', 'city_id', 'city_store',
  'city_id', 'store', all_value => 'all');
SELECT tandem.route_by_query('stores', '{film}',
  'SELECT store_id FROM inventory i WHERE i.film_id = r.film_id');
SELECT tandem.route_by_function('stores', '{actor}', 'stores_of');
SELECT tandem.map_table('stores', 'customer', expressions => '{"email": "md5(email)"}');
SQL

my $masked = $source->query(<<'SQL');
SELECT string_agg(CASE attname WHEN 'email' THEN 'md5(email)'
  ELSE quote_ident(attname) END, ', ' ORDER BY attnum)
  FROM pg_attribute WHERE attrelid = 'customer'::regclass AND attnum > 0 AND NOT attisdropped
SQL

sub check_rows
{
	my ($when) = @_;

	for my $id (1, 2)
	{
		my %queries = (
			customer => "SELECT $masked FROM customer WHERE store_id = $id",
			inventory => "SELECT * FROM inventory WHERE store_id = $id",
			rental =>
			  "SELECT r.* FROM rental r JOIN customer c USING (customer_id) WHERE store_id = $id",
			payment =>
			  "SELECT p.* FROM payment p JOIN rental r USING (rental_id)
			     JOIN customer c ON c.customer_id = r.customer_id WHERE store_id = $id",
			staff => "SELECT * FROM staff WHERE store_id % 2 + 1 = $id",
			address =>
			  "SELECT * FROM address
			     WHERE city_id IN (SELECT city_id FROM city_store WHERE store IN ('$id', 'all'))",
			film =>
			  "SELECT * FROM film
			     WHERE film_id IN (SELECT film_id FROM inventory WHERE store_id = $id)",
			actor => 'SELECT * FROM actor WHERE last_name ' . ($id == 1 ? q{< 'P'} : q{>= 'H'}),
			city => 'TABLE city');

		has_rows($source, $stores{$id}, \%queries, "store $id holds its rows $when");
	}
	return;
}

stream_to($source, q{exclude => '{city_store}', full_identity => true}, @stores{ 1, 2 });
check_rows('after the copy');

$source->query(<<'SQL');
UPDATE customer SET store_id = 3 - store_id WHERE customer_id < 20;
UPDATE customer SET email = 'new@example.org' WHERE customer_id BETWEEN 15 AND 30;
UPDATE rental SET customer_id = customer_id % 500 + 1 WHERE rental_id < 100;
UPDATE payment SET rental_id = 7, amount = amount + 1 WHERE payment_id % 500 = 0;
UPDATE payment SET payment_date = payment_date + '31 days'
  WHERE payment_id % 50 = 1 AND payment_date < (SELECT min(payment_date) + '20 days' FROM payment);
DELETE FROM payment WHERE payment_id % 300 = 2;
UPDATE staff SET store_id = 1 WHERE staff_id < 40 AND staff_id > 2;
UPDATE actor SET last_name = reverse(last_name) WHERE actor_id < 50;
UPDATE inventory SET store_id = 3 - store_id WHERE film_id < 10;
UPDATE film SET title = title || '!' WHERE film_id < 10;
SQL
catch_up($source);
check_rows('after moves');

$source->query(<<'SQL');
UPDATE city_store SET store = '1' WHERE city_id < 50;
DELETE FROM city_store WHERE city_id BETWEEN 100 AND 150;
INSERT INTO city_store SELECT city_id, 'all' FROM city WHERE city_id BETWEEN 201 AND 220;
UPDATE city_store SET city_id = city_id - 200 WHERE city_id BETWEEN 301 AND 320;
UPDATE address SET city_id = city_id % 500 + 1 WHERE address_id % 20 = 0;
SQL
catch_up($source);
check_rows('after changes to the lookup table');
is($stores{1}->query(q{SELECT to_regclass('city_store')}),
	'', 'the lookup table, which is outside the stream, is not sent');

$source->query('UPDATE customer SET store_id = 3 - store_id WHERE customer_id % 9 = 0');
$cluster->stop('immediate');
$cluster->start;
$source->query(
	q{UPDATE customer SET store_id = 3 - store_id WHERE customer_id % 18 = 0;
	  SELECT tandem.resume_stream('s')}
);
catch_up($source);
check_rows('after a crash');
is(verdict($source, $_, q{exclude => '{city_store}'}), 't|0|0|0|0', $_->name . ' compares equal')
  for @stores{ 1, 2 };

my $foreign =
  $source->query('SELECT i FROM inventory i WHERE store_id = 2 ORDER BY inventory_id LIMIT 1');
$stores{1}->query(<<"SQL");
SET session_replication_role = replica;
DELETE FROM rental WHERE rental_id IN (SELECT rental_id FROM rental ORDER BY 1 LIMIT 5);
DELETE FROM customer WHERE customer_id = (SELECT min(customer_id) FROM customer);
UPDATE customer SET email = NULL WHERE customer_id = (SELECT max(customer_id) FROM customer);
INSERT INTO inventory SELECT (@{[ literal($foreign) ]}::inventory).*;
SQL
is(verdict($source, $stores{1}, q{tables => '{rental,customer,inventory}'}),
	'f|6|1|1|0', "compare finds the damage, and another store's row");
is(repair($source), '6|1|1', 'a repair changes just that');
catch_up($source);
check_rows('after the repair');

done_testing();
