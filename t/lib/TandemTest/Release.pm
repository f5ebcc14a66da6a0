# Helpers for the tests of updating the extension.

package TandemTest::Release;

use strict;
use warnings;

use Exporter                qw(import);
use PostgreSQL::Test::Utils qw(run_command);
use Test::More;

our @EXPORT_OK = qw(same_catalog);

# pg_dump leaves out an extension's members, so they are first made ordinary objects.  That
# forgets the rest of what the extension records, which is read beforehand.
my $DETACH_MEMBERS = <<'SQL';
SELECT extversion FROM pg_extension WHERE extname = 'pg_tandem';
SELECT config::regclass::text, condition
  FROM pg_extension, unnest(extconfig, extcondition) c(config, condition)
 WHERE extname = 'pg_tandem' ORDER BY 1;
SELECT pg_describe_object(classoid, objoid, objsubid), acl::text
  FROM pg_init_privs, unnest(initprivs) acl
 WHERE objoid >= 16384 AND acl::text !~ '^(pg_monitor|postgres)=' ORDER BY 1, 2;
SELECT pg_describe_object(classid, objid, 0) FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
 WHERE extname = 'pg_tandem' AND deptype = 'e' ORDER BY 1;
SELECT format('ALTER EXTENSION pg_tandem DROP %s %s', replace(type, '-', ' '), identity)
  FROM pg_depend d JOIN pg_extension e ON e.oid = refobjid, pg_identify_object(classid, objid, 0)
 WHERE extname = 'pg_tandem' AND deptype = 'e'
   AND NOT EXISTS (SELECT FROM pg_depend
     WHERE (classid, objid, deptype) = (d.classid, d.objid, 'i')) \gexec
SQL

# Returns the extension's objects, comments and grants as a list of lines.
sub catalog_of
{
	my ($database) = @_;
	my $recorded = $database->query($DETACH_MEMBERS);
	my ($dump, $error) = run_command(
		[
			'pg_dump', '--schema-only',
			'--exclude-schema=public', '--no-publications',
			$database->conninfo
		]);

	die "pg_dump failed: $error\n" if $dump !~ /CREATE TABLE tandem\.job /;

	# The nodes are the user's, and the order of grants means nothing.
	my @entries = grep { !/Type: (SERVER|USER MAPPING);/ } split /^--\n(?=-- Name: )/m,
	  $dump =~ s/^(\\|-- Dumped).*\n//mgr;

	return [ (split /\n/, $recorded),
		map { /Type: ACL;/ ? sort split /\n/ : split /\n/ } @entries ];
}

# Tests that the extension has the same objects, comments and grants in both databases.  It cannot
# be used in them afterwards, because its members are no longer part of it.
sub same_catalog
{
	my ($updated, $fresh, $name) = @_;
	my ($got, $expected) = map { catalog_of($_) } $updated, $fresh;
	my %surplus;

	$surplus{$_}++ for @$got;
	$surplus{$_}-- for @$expected;
	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return is_deeply($got, $expected, $name)
	  || diag(map { ($surplus{$_} > 0 ? 'updated' : 'fresh') . ": $_\n" }
		  grep { $surplus{$_} } sort keys %surplus);
}

1;
