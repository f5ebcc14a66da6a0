# Test that the tables and columns that exist when the extension is updated from 0.1 are approved,
# and that later ones are withheld.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Routes qw(routing_cluster withheld);

my $cluster = routing_cluster();
my $TABLES =
  'CREATE TABLE client (id int PRIMARY KEY, store int, card text);
   CREATE TABLE film (id int); CREATE TABLE unsent (id int);';

# Makes a host of 0.1 with the rows that its calls would leave: a router, a mask, and a copy of two
# tables.
sub old_host
{
	my ($name, $source) = @_;
	my $host = new_database($cluster, $name);

	$host->query(<<"SQL");
CREATE EXTENSION pg_tandem VERSION '0.1';
CREATE SERVER source FOREIGN DATA WRAPPER tandem OPTIONS (host '@{[ $cluster->host ]}',
  port '@{[ $cluster->port ]}', dbname '$source');
CREATE USER MAPPING FOR postgres SERVER source OPTIONS (user 'postgres');
CREATE SERVER store FOREIGN DATA WRAPPER tandem OPTIONS (dbname 'store', node_group 'stores');
INSERT INTO tandem.router VALUES (DEFAULT, 'postgres', 'source', 'stores', 'filter', '{}');
INSERT INTO tandem.router_table VALUES (1, 'public.client', '(r.store = 1)',
  '{store}', true, NULL, NULL, '{}', '{}', false, '{}');
INSERT INTO tandem.mapping (owner, source, node_group, table_name,
  exclude_columns, sent_columns, masks)
  VALUES ('postgres', 'source', 'stores', 'public.client', '{card}', '{id,store}', '{}');
INSERT INTO tandem.job (owner, kind, source, target, options, state)
  VALUES ('postgres', 'copy', 'source', 'store', '{}', 'done');
INSERT INTO tandem.job_table VALUES (1, 1, 'public.client'), (1, 2, 'public.film');
SQL
	return $host;
}

my $present = new_database($cluster, 'present');
my $host = old_host('reaching', 'present');

$present->query($TABLES);
is($host->attempt('ALTER EXTENSION pg_tandem UPDATE')->{err}, '', 'the update reaches the source');
$present->query('CREATE TABLE backup AS TABLE client; ALTER TABLE film ADD cost int');
is(withheld($host), 'backup film.cost',
	'what is made right after it is withheld, and nothing else');
$present->query('ALTER TABLE client RENAME store TO shop');
is(withheld($host), 'backup client film.cost',
	'a router of 0.1 holds on to its column');

$host = old_host('missing', 'absent');
like(
	$host->attempt('ALTER EXTENSION pg_tandem UPDATE')->{err},
	qr/WARNING: .* could not list the tables of source "source"/,
	'it warns if the source is away');
$host->query('SELECT tandem.drop_router(1)');
new_database($cluster, 'absent')->query($TABLES);
is( withheld($host),
	'client unsent',
	'then only what was sent is known, and a router that is dropped meanwhile is remembered');

done_testing();
