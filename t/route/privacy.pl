# Test that no statement that reaches a node contains another node's row or an unmasked value,
# even when the source's tables are renamed, moved or detached.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

use TandemTest;
use TandemTest::Jobs    qw(copy_to);
use TandemTest::Streams qw(catch_up new_host);
use TandemTest::Routes  qw(routing_cluster new_store stream_to has_rows);

my $SALE =
  'CREATE TABLE sale (id int PRIMARY KEY, store text, buyer text) PARTITION BY RANGE (id);';
my $ROUTES = q{SELECT tandem.route_by_column('stores', '{sale}', 'store', source => '%1$s');}
  . q{SELECT tandem.map_table('stores', 'sale', expressions => '{"buyer": "md5(buyer)"}',
        source => '%1$s');};
my $source = new_host(routing_cluster(), 'source', $SALE . sprintf $ROUTES, 'local');

sub new_part
{
	my ($n) = @_;

	return
	  "CREATE TABLE sale_$n PARTITION OF sale FOR VALUES FROM (${n}0) TO (${n}9);
	   INSERT INTO sale VALUES (${n}1, 'north', 'ann'), (${n}2, 'south', 'bob');";
}

sub masked
{
	my @tables = @_;

	return { map { $_ => "SELECT id, store, md5(buyer) FROM $_ WHERE store = 'north'" } @tables };
}

# No stream runs, and no job has seen these.
$source->query(new_part(1) . 'ALTER TABLE sale DETACH PARTITION sale_1');
$source->query(new_part(2) . 'ALTER TABLE sale DETACH PARTITION sale_2 CONCURRENTLY');
$source->query("ALTER TABLE sale RENAME TO first; $SALE"
	  . new_part(3)
	  . "ALTER TABLE sale RENAME TO second; $SALE");
$source->query(new_part(4) . "CREATE SCHEMA attic; ALTER TABLE sale SET SCHEMA attic; $SALE");

my $archive = new_store($source, 'archive', 'north');

copy_to($source, $archive);
has_rows(
	$source, $archive,
	masked(qw(sale_1 sale_2 second attic.sale)),
	'a table that is detached, renamed or moved keeps its router and its mask');

my $remote = new_store($source, 'remote', 'remote', 'sources');
my @copies = map { new_store($source, $_, 'north') } qw(before after);

$remote->query($SALE);
$source->query(sprintf $ROUTES, 'remote');
$remote->query(new_part(1));
copy_to($source, $copies[0], q{source => 'remote'});
$remote->query('ALTER TABLE sale DETACH PARTITION sale_1');
copy_to($source, $copies[1], q{source => 'remote'});
has_rows($remote, $copies[1], masked('sale_1'),
	'on a source without the extension, so does one that a job has seen');

# Every statement and parameter that reaches this node is logged.  A trigger logs the rows, which
# may come by COPY.
my $away = new_cluster('away', log_statement => 'all');
my $store = new_database($away, 'store');
my @TABLES = qw(by_column by_filter by_parent by_lookup by_query);
my $create = join '',
  map { "CREATE TABLE $_ (id int PRIMARY KEY, store text, note text UNIQUE, secret text);" }
  @TABLES;
my $shop = new_host($source->cluster, 'shop', $create . <<'SQL');
CREATE TABLE listing (id int PRIMARY KEY, store text) PARTITION BY RANGE (id);
CREATE TABLE listing_0 PARTITION OF listing FOR VALUES FROM (0) TO (1000);
INSERT INTO listing SELECT n, CASE n % 2 WHEN 0 THEN 'north' ELSE 'south' END
  FROM generate_series(1, 999) n;
SELECT tandem.route_by_column('stores', '{by_column}', 'store');
SELECT tandem.route_by_filter('stores', '{by_filter}', 'store = :external_id');
SELECT tandem.route_by_parent('stores', '{by_parent}', 'by_column', '{id}');
SELECT tandem.route_by_lookup('stores', '{by_lookup}', 'id', 'listing', 'id', 'store');
SELECT tandem.route_by_query('stores', '{by_query}', 'SELECT r.store');
SELECT tandem.map_table('stores', tablename, expressions => '{"secret": "md5(secret)"}')
  FROM pg_tables WHERE tablename ~ '^by_';
SQL

sub on_all
{
	my ($sql) = @_;

	return $shop->query(join '', 'BEGIN;', (map { ($sql =~ s/TABLE_NAME/$_/gr) . ';' } @TABLES),
		'COMMIT');
}

sub add_rows
{
	my ($from, $to) = @_;

	return on_all(
		"INSERT INTO TABLE_NAME SELECT id, store, store || '-note-' || id, 'unmasked'
		   FROM listing WHERE id BETWEEN $from AND $to"
	);
}

sub check_rows
{
	my ($name) = @_;
	my %queries = map {
		$_ =>
		  "SELECT id, t.store, note, md5(secret) FROM $_ t JOIN listing l USING (id)
		     WHERE l.store = 'north'"
	} @TABLES;

	catch_up($shop);
	return has_rows($shop, $store, \%queries, $name);
}

$store->query($create . <<'SQL');
CREATE FUNCTION tell() RETURNS trigger
  LANGUAGE plpgsql AS $$BEGIN RAISE LOG 'arrived: %', NEW; RETURN NEW; END$$;
SELECT format('CREATE TRIGGER tell BEFORE INSERT ON %I FOR EACH ROW EXECUTE FUNCTION tell()',
  tablename),
       format('ALTER TABLE %I ENABLE ALWAYS TRIGGER tell', tablename)
         FROM pg_tables WHERE tablename ~ '^by_' \gexec
SQL
$shop->query(
	q{SELECT tandem.add_node('store', } . literal($store->conninfo) . q{, 'north', 'stores')});
add_rows(1, 10);
stream_to($shop, q{'{by_*}', full_identity => true}, $store);
add_rows(11, 20);
on_all(
	q{UPDATE TABLE_NAME SET note = note || '-changed' WHERE id % 3 = 0;
	  DELETE FROM TABLE_NAME WHERE id IN (4, 5)}
);
check_rows('five kinds of router feed a node');
$store->query(join '', map { "DELETE FROM $_ WHERE id = 2; INSERT INTO $_ VALUES (1);" } @TABLES);
$shop->query(q{SELECT tandem.resync('s', 'store')});
check_rows('which is resynced');

my $heard = slurp_file($away->logfile);

like($heard, qr/\$\d = .*north-note-12-changed/, 'its log has the values that were sent to it');
is_deeply([ $heard =~ /^.*(?:south|unmasked).*$/mg ], [],
	q{but no other node's, and none unmasked});

# One query for each table that needs the source, and a few to describe them, whatever the number of
# rows.
$shop->query(q{SELECT tandem.pause_stream('s'); ALTER DATABASE shop SET log_statement = 'all'});
add_rows(21, 999);

my $offset = -s $shop->cluster->logfile;

$shop->query(q{SELECT tandem.resume_stream('s')});
$store->wait_for('SELECT max(id) FROM by_query', 998);

my $reads = () = slurp_file($shop->cluster->logfile, $offset) =~ /LOG: .*md5\(.*secret/g;

ok($reads >= @TABLES && $reads <= 4 * @TABLES,
	'the source is asked for each batch, and not for each of 4,895 rows')
  or diag("$reads queries");

# While its lookup table is out of the publication, no change says that a row has moved.
$shop->query(<<'SQL');
BEGIN;
ALTER TABLE listing_0 REPLICA IDENTITY NOTHING;
UPDATE listing SET store = CASE id WHEN 21 THEN 'north' ELSE 'south' END WHERE id IN (21, 22);
ALTER TABLE listing_0 REPLICA IDENTITY DEFAULT;
COMMIT;
INSERT INTO by_lookup VALUES (1000);
SQL
catch_up($shop);
is($store->query('SELECT id FROM by_lookup WHERE id IN (21, 22, 1000)'),
	21, 'rows move though their lookup table was not published for a while');
$shop->query(q{BEGIN; CREATE TABLE listing_1 PARTITION OF listing DEFAULT; }
	  . q{INSERT INTO listing VALUES (1000, 'north'); COMMIT});
catch_up($shop);
is($store->query('SELECT max(id) FROM by_lookup'), 1000, '... or is a new partition');

done_testing();
