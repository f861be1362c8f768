package report

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"

	"golang.org/x/text/language"
	"golang.org/x/text/message"
)

// whole writes 12,345.
func whole(n int64) string { return message.NewPrinter(language.English).Sprint(n) }

func counted(n int64, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return whole(n) + " " + noun + "s"
}

// rounded writes about three significant digits.
func rounded(x float64) string {
	if size := math.Abs(x); size >= 999.5 && size < 1e9 {
		return whole(int64(math.Round(x)))
	}
	return tidyExponent(strconv.FormatFloat(x, 'g', 3, 64))
}

var tidyExponent = strings.NewReplacer("e+0", "e", "e+", "e", "e-0", "e-").Replace

// percent never rounds a little to none, or nearly all to all.
func percent(share float64) string {
	switch {
	case share > 0 && share < 0.001:
		return "under 0.1%"
	case share < 1 && share > 0.999:
		return "over 99.9%"
	case share > 0 && share < 0.1, share < 1 && share > 0.99:
		return fmt.Sprintf("%.1f%%", 100*share)
	}
	return fmt.Sprintf("%.0f%%", 100*share)
}

func accuracy(share float64) string { return fmt.Sprintf("%.1f%%", 100*share) }

// shorten bounds a text from a log, and blanks the control characters that a terminal would act on.
func shorten(text string, limit int) string {
	if len(text) > limit {
		text = strings.ToValidUTF8(text[:limit], "") + "…"
	}
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}
