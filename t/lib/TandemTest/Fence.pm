# Helpers for the tests of fences.

package TandemTest::Fence;

use strict;
use warnings;

use Exporter qw(import);
use Test::More;

our @EXPORT_OK = qw(is_fenced is_writable fence_objects);

# Tests that a statement fails at a fence, which names this node as the one that takes the writes.
sub is_fenced
{
	my ($database, $sql, $node, $name) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return $database->fails($sql, '25006', qr/writes belong on node "\Q$node\E"/, $name);
}

# Tests that a statement succeeds, and rolls it back.
sub is_writable
{
	my ($database, $sql, $name) = @_;

	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return is($database->attempt("BEGIN; $sql; ROLLBACK")->{err}, '', $name);
}

# Returns the kinds of objects that fences have in a database, in one line.
sub fence_objects
{
	my ($database) = @_;

	return $database->query(<<'SQL');
SELECT string_agg(DISTINCT kind, ' ' ORDER BY kind) FROM (
  SELECT 'event', evtname FROM pg_event_trigger UNION ALL SELECT 'flag', relname FROM pg_class
  UNION ALL SELECT 'function', proname FROM pg_proc
  UNION ALL SELECT 'trigger', tgname FROM pg_trigger
) o(kind, name) WHERE name ~ '^pg_tandem_fence_'
SQL
}

1;
