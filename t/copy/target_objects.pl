# Test what a copy does about the target's own partitions, sequences, large objects and settings.
# Each must be replaced, left unharmed or reported.

use strict;
use warnings;

use TandemTest;
use TandemTest::Jobs qw(new_target copy_to);
use Test::More;

my $cluster = new_cluster('main');
my $source = new_database($cluster, 'source');
my $events = <<'SQL';
CREATE TABLE events (id int) PARTITION BY RANGE (id);
CREATE TABLE low PARTITION OF events FOR VALUES FROM (0) TO (10);
CREATE TABLE high PARTITION OF events FOR VALUES FROM (10) TO (20);
SQL

$source->query(
	"CREATE EXTENSION pg_tandem;
	 $events INSERT INTO events VALUES (1), (11); SELECT lo_create(5000)"
);

my $target = new_target($source, $cluster, 'extended', $events . <<'SQL');
CREATE TABLE old PARTITION OF events FOR VALUES FROM (-10) TO (0) PARTITION BY RANGE (id);
CREATE TABLE oldest PARTITION OF old DEFAULT;
INSERT INTO events VALUES (-1);
SQL
$source->fails(
	q{SELECT tandem.copy('extended')},
	'55000',
	qr/public\.oldest .* has rows/,
	'rows of a partition that only the target has count');
$target->query(
	'INSERT INTO events VALUES (12); SELECT lo_create(5000), lo_create(5001), lo_create(5002)');
like(
	copy_to($source, $target, q{exclude => '{high}', if_exists => 'truncate'}),
	qr/WARNING: .*large objects that only it has: 2/,
	'the target\'s own large objects are reported');
is($target->query('TABLE events ORDER BY 1'),
	"1\n12", 'truncate empties that partition, and not an excluded one');

my $drawing = <<'SQL';
CREATE SEQUENCE common;
CREATE SEQUENCE falling INCREMENT -1;
CREATE TABLE a (id int DEFAULT nextval('common'), own serial, down int DEFAULT nextval('falling'));
CREATE TABLE b (id int DEFAULT nextval('common'));
SQL
my $next = q{SELECT nextval('common'), nextval('a_own_seq'), nextval('falling')};
my $far = 'ALTER SEQUENCE common RESTART 1000;
   ALTER SEQUENCE a_own_seq RESTART 2000; ALTER SEQUENCE falling RESTART -3000;';

$source->query("$drawing INSERT INTO a DEFAULT VALUES; INSERT INTO a DEFAULT VALUES");
$target = new_target($source, $cluster, 'ahead', $drawing . $far);
copy_to($source, $target, q{'{a}', if_exists => 'append'});
is($target->query($next), '1000|2000|-3000', 'append winds no restarted sequence back');
copy_to($source, $target, q{'{a}', if_exists => 'truncate'});
is($target->query($next), '1001|3|-3',
	'truncate does, but not one that an uncopied table draws on');
copy_to($source, $target, q{'{a, b}', if_exists => 'truncate'});
is($target->query($next), '3|3|-3', '... until that is replaced too');

$target = new_target($source, $cluster, 'behind', $drawing);
copy_to($source, $target, q{'{a}', if_exists => 'append'});
is($target->query($next), '3|3|-3', 'sequences that are behind move forward');
$source->query('ALTER SEQUENCE common START 500');
$target = new_target($source, $cluster, 'created');
copy_to($source, $target, q{'{a}', if_exists => 'append'});
is($target->query($next), '3|3|-3', 'a created one gets its position, even before its start');

my $keyed = <<'SQL';
CREATE TABLE owners (id int PRIMARY KEY) PARTITION BY HASH (id);
CREATE TABLE all_owners PARTITION OF owners FOR VALUES WITH (MODULUS 1, REMAINDER 0);
CREATE TABLE pets (owner int REFERENCES owners, friend int);
SQL
my $unchecked = q{SELECT substring(problem FROM 'key (\S+)') FROM tandem.preflight('keyed', '{%s}')
      WHERE problem ~ 'not checked'};

$source->query($keyed);
$target = new_target($source, $cluster, 'keyed', $keyed);
is($source->query(sprintf $unchecked, 'pets'),
	'pets_owner_fkey', 'a foreign key to an uncopied table gets a warning');
is($source->query(sprintf $unchecked, 'pets, owners'), '',
	'... and one to a copied table does not');
$target->query('ALTER TABLE pets ADD FOREIGN KEY (friend) REFERENCES owners');
is($source->query(sprintf $unchecked, 'pets, owners'),
	'pets_friend_fkey', '... unless the source lacks it');

$source->query(<<'SQL');
ALTER TABLE pets ENABLE ROW LEVEL SECURITY, ALTER friend SET DEFAULT 0;
CREATE POLICY mine ON pets USING (true);
GRANT SELECT ON pets TO pg_monitor;
CREATE MATERIALIZED VIEW tally AS SELECT 1 AS n;
CREATE INDEX tally_n ON tally (n);
SQL
$target->query('CREATE MATERIALIZED VIEW tally AS SELECT 1 AS n');
my $said = copy_to($source, $target);
my $lacking = 'SELECT for pg_monitor, policy mine, row security, the default of friend';
like(
	$said,
	qr/public\.pets .* lacks $lacking$/m,
	'an existing table is told to lack more than its keys');
like(
	$said,
	qr/index public\.tally_n is left out: materialized view public\.tally exists/,
	'... and so is any other object');
unlike($said, qr/the database|encoding|collation/, 'databases that are alike are worth no word');

# pg_dump splits a view that needs a primary key into a placeholder and a rule.
$source->query(<<'SQL');
CREATE TABLE excluded (id int PRIMARY KEY, note text);
CREATE VIEW split AS SELECT id, note FROM excluded GROUP BY id;
CREATE VIEW above AS TABLE split;
ALTER DATABASE source SET app.key = 'opensesame';
ALTER ROLE postgres IN DATABASE source SET work_mem = '5MB';
GRANT CREATE ON DATABASE source TO pg_monitor;
REVOKE CONNECT ON DATABASE source FROM PUBLIC;
SQL
$target = new_database($cluster, 'other', q{TEMPLATE template0 ENCODING LATIN1 LOCALE 'C'});
$source->add_node(other => $target);
$said = copy_to($source, $target, q{exclude => '{excluded}'});
is($target->query(q{SELECT viewname FROM pg_views WHERE schemaname = 'public'}),
	'', 'a split view goes with its excluded table');
like($said, qr/view public\.split is left out/, '... and is reported');
like(
	$said,
	qr/NOTICE: .*settings .* left out: app\.key, work_mem for postgres$/m,
	'the database\'s settings are reported');
unlike($said, qr/opensesame/, '... without their values');
like($said, qr/NOTICE: .*left out: CREATE for pg_monitor$/m, '... and its grants');
like($said, qr/NOTICE: .*has not: CONNECT for PUBLIC$/m, '... and what it has revoked');
like($said, qr/WARNING: .*encoding is UTF8 .* but LATIN1 on/, '... and another encoding');

done_testing();
