# reprise run --script examples/primes.py --var limit=100
primes = [n for n in range(2, limit) if all(n % d for d in range(2, n))]
print(f"There are {len(primes)} primes below {limit}.")
final_answer({"count": len(primes), "largest": primes[-1]})
