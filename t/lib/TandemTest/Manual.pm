# Read the pages of the manual, and the code in them.

package TandemTest::Manual;

use strict;
use warnings;

use Exporter                qw(import);
use PostgreSQL::Test::Utils qw(slurp_file);

our @EXPORT_OK = qw(manual_pages code_blocks prose statements);

my $FENCED = qr/^```(\w*)\n(.*?)^```\n/ms;

sub manual_pages
{
	return ('README.md', sort glob 'docs/*.md');
}

# Returns the fenced blocks of a page, each as [ language, text ].
sub code_blocks
{
	my ($page) = @_;
	my $text = slurp_file($page);
	my @blocks;

	push @blocks, [ $1, $2 ] while $text =~ /$FENCED/g;
	return @blocks;
}

# Returns the text of a page without its fenced blocks.
sub prose
{
	my ($page) = @_;

	return slurp_file($page) =~ s/$FENCED//gr;
}

# Returns the SQL of a page in order.  That is its sql blocks, cut after each line that ends a
# statement, and what its shell commands pass to psql -c.
sub statements
{
	my ($page) = @_;
	my @statements;

	for my $block (code_blocks($page))
	{
		my ($language, $text) = @$block;

		push @statements, $text =~ /(.+?(?:(?:;|\\gset) *(?:--[^\n]*)?\n|\z))/gs
		  if $language eq 'sql';
		push @statements, $text =~ /^psql .*-c '([^']*)'/mg if $language eq 'sh';
	}
	return @statements;
}

1;
