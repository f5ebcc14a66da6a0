/*-------------------------------------------------------------------------
 * early.c
 *	  Start AddressSanitizer before any other library.
 *
 * Debian's server links p11-kit, whose constructor calls malloc() under a lock of
 * the C library.  A sanitizer that first starts there needs that lock, and hangs.
 *-------------------------------------------------------------------------
 */
extern void __asan_init(void);

__attribute__((constructor)) static void
start_early(void)
{
	__asan_init();
}
