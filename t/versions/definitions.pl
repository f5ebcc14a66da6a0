# Test that definitions of every kind get from PostgreSQL 12 or 13 to a newer version and back, and
# that the two ways of printing them make no difference.

use strict;
use warnings;

use PostgreSQL::Test::Utils qw(slurp_file);
use TandemTest;
use TandemTest::Definitions qw(schema_rows no_difference repair_schema);
use TandemTest::Jobs        qw(new_target copy_to);
use TandemTest::Peer        qw(skip_without_old_peer new_peer);
use TandemTest::Streams     qw(new_host);
use Test::More;

skip_without_old_peer();

my ($old, $new) = (new_peer('old'), new_cluster('new'));
my $host = new_host($new, 'host');

new_database($_, 'postgres')->query('CREATE ROLE ann; CREATE ROLE bob; CREATE ROLE "odd ""role"')
  for $old, $new;

# Returns a script of t/schema/data without the syntax that came later.
sub script
{
	my ($name) = @_;
	my $sql = slurp_file("t/schema/data/$name.sql");
	my $returning = qr/^CREATE FUNCTION (?!.*LANGUAGE)[^;\$]*\s\KRETURN ([^;]*);/m;

	$sql =~ s/^CREATE (?:FUNCTION|PROCEDURE) [^;]*BEGIN ATOMIC.*?END;$//msg;
	$sql =~ s/$returning/LANGUAGE sql AS \$\$SELECT $1\$\$;/g;
	$sql =~ s/^CREATE STATISTICS \w+ ON \(.*//mg;
	$sql =~ s/ OR t IS NFC NORMALIZED//;
	$sql =~ s/ROWS WITH TIES/ROWS ONLY/;

	# repair_schema cannot put this on an inherited key that has not its parent's name.
	$sql =~ s/^COMMENT ON CONSTRAINT edge_node_fkey .*//m;
	return $sql;
}

for my $name (qw(families kinds printing))
{
	my $source = new_target($host, $old, $name, script($name));
	my ($copied, $repaired) = map { new_target($host, $new, "${name}_$_") } qw(copied repaired);
	my $back = new_target($host, $old, "${name}_back");
	my $from = "source => '$name'";

	copy_to($host, $copied, $from);
	no_difference($host, $copied, "$name: a copy is like its source", $from);
	repair_schema($host, $repaired, $from);
	no_difference($host, $repaired, '... and so is what repair_schema makes', $from);
	repair_schema($host, $back, "source => '${name}_copied'");
	no_difference($host, $back, '... on the way back too', "source => '${name}_copied'");
}

# What old versions record in other ways still counts.
my $source = new_target($host, $old, 'source', <<'SQL');
CREATE COLLATION own FROM "C";
CREATE TYPE span AS RANGE (SUBTYPE = text, COLLATION = own);
CREATE TABLE tree (a int, word text COLLATE own) PARTITION BY LIST (a);
CREATE TABLE leaf PARTITION OF tree DEFAULT;
CREATE TRIGGER noted AFTER UPDATE ON tree
  FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
CREATE TABLE plain (word text COLLATE own)
SQL
my $target = new_target($host, $new, 'target');

copy_to($host, $target, q{source => 'source'});
$target->query(<<'SQL');
ALTER TABLE leaf DISABLE TRIGGER noted;
ALTER TABLE plain ALTER word TYPE text COLLATE "C";
DROP TYPE span;
CREATE TYPE span AS RANGE (SUBTYPE = text, COLLATION = "C")
SQL
is(schema_rows($host, $target, q{source => 'source'}) . "\n", <<'ROWS', 'real differences show');
changed trigger public.leaf.noted
changed column public.plain.word
changed type public.span
ROWS

done_testing();
