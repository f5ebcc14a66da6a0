# Test that a parent router goes on selecting the right rows after its foreign key has been
# dropped, or replaced by one that refers to another column of the parent.

use strict;
use warnings;

use Test::More;

use TandemTest;
use TandemTest::Streams qw(catch_up new_host);
use TandemTest::Routes  qw(routing_cluster new_store);

my $source = new_host(routing_cluster(), 'source', <<'SQL');
CREATE TABLE client (id int PRIMARY KEY, store int NOT NULL, code int UNIQUE);
CREATE TABLE sale (id int PRIMARY KEY, client int CONSTRAINT of_client REFERENCES client)
SQL
my $store = new_store($source, 'north', '1', 'stores');

$source->query(<<'SQL');
SELECT tandem.route_by_column('stores', '{client}', 'store');
SELECT tandem.route_by_parent('stores', '{sale}', 'client');
SELECT tandem.create_stream('s', full_identity => true);
SELECT tandem.add_destination('s', 'north');
INSERT INTO client VALUES (1, 1);
INSERT INTO sale VALUES (1, 1)
SQL
catch_up($source);
$source->query(
	'ALTER TABLE sale DROP CONSTRAINT of_client; INSERT INTO sale VALUES (2, 2), (3, 3)');
catch_up($source);
$source->query('INSERT INTO client VALUES (2, 1), (3, 2)');
catch_up($source);
is($store->query('SELECT array_agg(id ORDER BY id) FROM sale'),
	'{1,2}', 'a row that came before its parent follows that');

# This key lets sale 4 exist before the client whose id it has.
$source->query(<<'SQL');
UPDATE client SET code = id;
INSERT INTO client VALUES (10, 2, 4);
ALTER TABLE sale ADD CONSTRAINT of_client FOREIGN KEY (client) REFERENCES client (code);
INSERT INTO sale VALUES (4, 4)
SQL
catch_up($source);
$source->query('INSERT INTO client VALUES (4, 1)');
catch_up($source);
is($store->query('SELECT array_agg(id ORDER BY id) FROM sale'),
	'{1,2,4}', 'a foreign key to another column of the parent does not count');

$source->query('ALTER TABLE sale DROP CONSTRAINT of_client; INSERT INTO sale VALUES (5, 5)');
catch_up($source);
$source->query(<<'SQL');
BEGIN;
INSERT INTO client VALUES (5, 1);
ALTER TABLE sale ADD CONSTRAINT of_client FOREIGN KEY (client) REFERENCES client;
COMMIT
SQL
catch_up($source);
is($store->query('SELECT count(*) FROM sale WHERE id = 5'),
	1, 'a parent that is inserted just before the key is added back brings its child');

done_testing();
