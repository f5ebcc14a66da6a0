# Test copy, compare and streams between two major versions of PostgreSQL, with the extension on
# either.  It needs PEER_CONFIG.

use strict;
use warnings;

use TandemTest;
use TandemTest::Compare qw(verdict repair);
use TandemTest::Peer    qw(peer_is_old);
use Test::More;

plan skip_all => 'PEER_CONFIG names no other version' if !$ENV{TANDEM_PEER};
plan skip_all => 'the peer is too old for the extension' if peer_is_old();

my ($old, $new) =
  sort { $a->pg_version->major <=> $b->pg_version->major }
  new_cluster('own', wal_level => 'logical'),
  new_cluster('peer', wal_level => 'logical', initdb => [], install_path => $ENV{TANDEM_PEER});

plan skip_all => 'PEER_CONFIG names the same version'
  if $old->pg_version->major == $new->pg_version->major;

# Each version's pg_dump writes definitions in its own way, so the catalogs are asked.
# They differ on whether the array of an extension's type is a member too.
my $objects = <<'SQL';
WITH members AS (SELECT objid FROM pg_depend WHERE deptype = 'e')
SELECT DISTINCT type, identity FROM pg_depend, pg_identify_object(classid, objid, 0)
 WHERE objid >= 16384
   AND type IN ('table', 'index', 'sequence', 'view', 'materialized view', 'function', 'type',
                'trigger', 'rule', 'policy', 'table constraint')
   AND identity !~ 'tandem|pg_toast|_ConstraintTrigger_'
   AND objid NOT IN (SELECT oid FROM pg_constraint WHERE contype = 'n' UNION TABLE members)
   AND objid NOT IN (SELECT typarray FROM pg_type WHERE oid IN (TABLE members))
 ORDER BY 1, 2
SQL

my @drift = map { "t/cases/$_.drift.sql" } case_names('drift');
my @changes = map { "t/cases/$_.changes.sql" } case_names('changes');
my @planted = (0, 0, 0);

for my $file (@drift)
{
	my @counts =
	  PostgreSQL::Test::Utils::slurp_file($file) =~ /\A.*missing=(\d+) extra=(\d+) changed=(\d+)/;

	$planted[$_] += $counts[$_] for 0 .. 2;
}
new_database($old, 'cases')->load_cases;

for my $side (qw(older newer))
{
	my $source = new_database($old, "source_$side", 'TEMPLATE cases');
	my ($copied, $moved) = map { new_database($new, "${_}_$side") } qw(copied moved);
	my $host = $side eq 'older' ? $source : new_database($new, 'control');
	my $from = q{source => 'old'};

	$host->query('CREATE EXTENSION pg_tandem');
	$host->add_node(old => $source)->add_node(copied => $copied)->add_node(moved => $moved);

	$host->query("SELECT tandem.copy('copied', $from)");
	same_data($source, $copied, name => "a copy by the $side version brings the rows");
	is_deeply(
		[ split /\n/, $copied->query($objects) ],
		[ split /\n/, $source->query($objects) ],
		'... and the objects');

	# The first pass hashes in SQL and the second in C, where both sides have the extension.
	$copied->run_files(@drift);
	is( verdict($host, 'copied', $from),
		join('|', 'f', @planted, 0),
		'a compare in SQL counts the drift');
	$_->query('CREATE EXTENSION IF NOT EXISTS pg_tandem') for $source, $copied;
	is( verdict($host, 'copied', $from),
		join('|', 'f', @planted, 0),
		'... as does one with the extension on both');
	is(repair($host), join('|', @planted), 'a repair changes those rows');
	same_data($source, $copied, rows_only => 1, name => '... and makes them equal');

	$host->query(
		"SELECT tandem.create_stream('up', $from, full_identity => true);
		 SELECT tandem.add_destination('up', 'moved')"
	);
	$source->run_files(@changes);
	$host->query(q{SELECT tandem.cutover('up', 'moved'); SELECT tandem.drop_stream('up')});
	same_data($source, $moved, name => 'a stream and its cutover bring the changes');
}

# The way back, as after an upgrade that has to be undone.
my $host = new_database($new, 'upgraded');
my $fallback = new_database($old, 'fallback');
my $table = 'CREATE TABLE item (id int PRIMARY KEY, price numeric, tags text[],
     facts jsonb, added timestamptz)';
my $rows = q{INSERT INTO item SELECT i, i / 7.0, ARRAY[i::text], to_jsonb(i), now()
      FROM generate_series(%d, %d) i};

$host->query("CREATE EXTENSION pg_tandem; $table;" . sprintf $rows, 1, 100);
$host->add_node(fallback => $fallback);
$host->fails(
	q{SELECT tandem.copy('fallback')},
	'0A000',
	qr/cannot take a schema/,
	'no schema goes to an older version');

$fallback->query($table);
$host->query(
	q{SELECT tandem.create_stream('back', '{item}');
	  SELECT tandem.add_destination('back', 'fallback')}
);
$host->query(
	sprintf($rows, 101, 200)
	  . '; UPDATE item SET price = -price WHERE id % 3 = 0; DELETE FROM item WHERE id % 5 = 0');
$host->query(q{SELECT tandem.catch_up('back')});
same_data($host, $fallback, name => 'rows do, into tables that exist');

done_testing();
