# Test that the manual has no SQL that t/manual/examples.pl would miss, that its links are not
# broken, and that the reference agrees with the installed functions and views.

use strict;
use warnings;

use File::Basename qw(dirname);
use Test::More;

use TandemTest;
use TandemTest::Manual qw(manual_pages code_blocks prose);

my $COMMAND = qr/SELECT|INSERT|UPDATE|DELETE|CREATE|ALTER|DROP|GRANT|REVOKE|SET|CALL|WITH|DO|BEGIN/;
my $STATEMENT = qr/^[ \t>]*($COMMAND\b.*|(?i:select .*tandem\.).*)/m;

sub anchors
{
	my ($page) = @_;

	return map { lc(s/[^\w -]//gr) =~ tr/ /-/r } prose($page) =~ /^#+ (.*)/mg;
}

sub leads_somewhere
{
	my ($page, $link) = @_;
	my ($path, $anchor) = split /#/, $link;
	my $file = $path eq '' ? $page : dirname($page) . "/$path";

	return -f $file && (!defined $anchor || grep { $_ eq $anchor } anchors($file));
}

for my $page (manual_pages())
{
	my $prose = prose($page);
	my @others = grep { $_->[0] ne 'sql' } code_blocks($page);
	my @missed = map { /$STATEMENT/g } $prose, map { $_->[1] } @others;

	push @missed, $prose =~ /^(.*(?:```|~~~).*)/mg;
	push @missed, map { "```$_" } grep { !/^(?:sh|ini|perl|text)$/ } map { $_->[0] } @others;
	is_deeply(\@missed, [], "$page has its SQL in sql blocks, and no block of an unknown kind");
	is_deeply([ grep { !/^https:/ && !leads_somewhere($page, $_) } $prose =~ /\]\(([^)]+)\)/g ],
		[], '... and no broken link');
}

my $readme = prose('README.md');
is_deeply([ grep { !/\.md$/ || index($readme, "]($_)") < 0 } glob 'docs/*' ],
	[], 'docs/ holds only pages that the README links to');

my $database = new_database(new_cluster('main'), 'postgres');
my ($calls, $views) =
  prose('docs/reference.md') =~ /^## Functions$(.*)^## Views and tables$(.*?)^## /ms;

$database->query('CREATE EXTENSION pg_tandem');

my %arguments = map { split /[|]/, $_, 2 } split /\n/, $database->query(<<'SQL');
SELECT proname, array_to_string(proargnames[1:pronargs], ', ') FROM pg_proc
 WHERE pronamespace = 'tandem'::regnamespace
   AND obj_description(oid, 'pg_proc') NOT LIKE 'internal%'
SQL
my %listed = $calls =~ /^\| `(\w+)\((.*?)\)` /mg;

s/ => [^,]+//g for values %listed;
is_deeply(\%listed, \%arguments,
	'the reference lists every function that is not internal, with its arguments');

my %columns = map { split /[|]/ } split /\n/, $database->query(<<'SQL');
SELECT relname, string_agg(attname, ', ' ORDER BY attnum)
  FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0
 WHERE relnamespace = 'tandem'::regnamespace AND relkind IN ('r', 'v')
   AND has_table_privilege('public', c.oid, 'SELECT')
 GROUP BY relname
SQL
is_deeply({ $views =~ /^\| `(\w+)`[^|]*\| `(\w+, [\w, ]+)` \|$/mg },
	\%columns, 'it lists every view that users can read, with its columns');

done_testing();
